package e2e

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// scene is an action whose every request, and every call to the spool's disk, is made to go wrong in
// turn. Package diskcache does the same for the calls of a download, a seal and an eviction.
type scene struct {
	hierarchical  bool
	flags         string
	before, after map[string][]byte
	act           func(m *mounted) error
}

func writing(flags int, data []byte) func(*mounted) error {
	return func(m *mounted) error {
		file, err := os.OpenFile(m.Path("f"), os.O_WRONLY|flags, 0)
		if err != nil {
			return err
		}
		_, err = file.Write(data)
		return errors.Join(err, file.Close())
	}
}

var scenes = sync.OnceValue(func() map[string]scene {
	type files = map[string][]byte
	old, small, other, streamed := noise(1, 2*mib), noise(2, 100), noise(3, 5000), noise(4, 9*mib)
	rename := func(m *mounted) error { return os.Rename(m.Path("d"), m.Path("e")) }
	tree, moved := files{"d/a": small, "d/s/b": other}, files{"e/a": small, "e/s/b": other}
	return map[string]scene{
		"download": {before: files{"f": old}, after: files{"f": old}, act: func(m *mounted) error {
			got, err := os.ReadFile(m.Path("f"))
			m.same("what was read before the failure", got, old[:len(got)])
			m.want(err != nil || len(got) == len(old), "the read ended after %d bytes", len(got))
			return err
		}},
		"commit":          {before: files{"f": other}, after: files{"f": small}, act: writing(os.O_TRUNC, small)},
		"streamed commit": {before: files{"f": other}, after: files{"f": streamed}, act: writing(os.O_TRUNC, streamed)},
		// A small spool makes a short file go in parts.
		"commit in parts": {before: files{"f": other}, after: files{"f": streamed}, act: writing(os.O_TRUNC, streamed), flags: "--write-spool-max-size-mb=11"},
		"edit":            {before: files{"f": old}, after: files{"f": slices.Concat(small, old[100:])}, act: writing(0, small)},
		"append":          {before: files{"f": old}, after: files{"f": slices.Concat(old, small)}, act: writing(os.O_APPEND, small)},
		"rename":          {before: tree, after: moved, act: rename},
		"folder rename":   {before: tree, after: moved, act: rename, hierarchical: true},
	}
})

// never is a step that no action reaches.
const never = math.MaxInt32

var requestFaults = map[string]gcssim.Fault{"refused": gcssim.Forbidden, "reply lost": gcssim.LoseReply, "killed": gcssim.None}

func TestFailureAtEveryRequest(t *testing.T) {
	t.Parallel()
	for title, s := range scenes() {
		t.Run(title, func(t *testing.T) {
			t.Parallel()
			requests := s.failRequest(t, never, "")
			if requests == 0 {
				t.Fatal("the action sent no request")
			}
			for manner := range requestFaults {
				for step := 1; step <= requests; step++ {
					t.Run(fmt.Sprint(manner, "/", step), func(t *testing.T) {
						t.Parallel()
						s.failRequest(t, step, manner)
					})
				}
			}
		})
	}
}

// failRequest runs the action while one of its requests goes wrong, and returns how many it has sent.
func (s scene) failRequest(t *testing.T, step int, manner string) (requests int) {
	w, fault := s.stage(t), requestFaults[manner]
	m, seen := w.mount(w.cached, s.flags), atomic.Int64{}
	w.server.SetFaults(func(gcssim.Request) gcssim.Fault {
		if seen.Add(1) != int64(step) {
			return gcssim.None
		}
		if manner == "killed" {
			m.Signal(syscall.SIGKILL)
		}
		return fault
	})
	err := s.act(m)
	w.server.SetFaults(nil)
	requests = int(seen.Load())
	reached := requests >= step
	w.want(err == nil || reached && fault != gcssim.LoseReply, "the action failed: %v", err)
	s.judge(m, err, reached && manner == "killed")
	return requests
}

func TestFailureAtEverySpoolCall(t *testing.T) {
	t.Parallel()
	for _, title := range []string{"commit", "streamed commit", "edit", "append"} {
		t.Run(title, func(t *testing.T) {
			t.Parallel()
			s := scenes()[title]
			for step, reached := 1, true; reached; step++ {
				for _, manner := range []string{"ENOSPC", "EIO", "kill"} {
					reached = false
					t.Run(fmt.Sprint(manner, "/", step), func(t *testing.T) { reached = s.failSpoolCall(t, step, manner) })
					if !reached {
						break
					}
				}
			}
		})
	}
}

// failSpoolCall runs the action while one of its calls to the spool's disk fails, and reports whether it has made that call.
func (s scene) failSpoolCall(t *testing.T, step int, manner string) (reached bool) {
	w := s.stage(t)
	w.env = []string{fmt.Sprint(failVariable, "=", step, " ", manner)}
	m := w.mount(w.cached)
	w.env = nil
	err := s.act(m)
	reached = strings.Contains(m.Log(), failMark)
	w.want(reached || err == nil && step > 2, "the action had %d steps and gave %v", step-1, err)
	s.judge(m, err, reached && manner == "kill")
	return reached
}

func (s scene) stage(t *testing.T) *world {
	t.Helper()
	w := makeWorld(t, s.hierarchical)
	for name, data := range s.before {
		w.bucket.Put(name, data)
	}
	return w
}

// judge checks that each file is wholly old or wholly new, that it is new if the action succeeded, and that nothing else remains.
func (s scene) judge(m *mounted, err error, killed bool) {
	m.t.Helper()
	if killed {
		m.kill()
		m.server.Settle()
		for _, path := range m.spooled("spool") {
			m.ok(os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)))
		}
		m = m.mount(m.cached)
	}
	before, after := slices.Sorted(maps.Keys(s.before)), slices.Sorted(maps.Keys(s.after))
	for i, name := range after {
		if hasContent(m.bucket.Get(name), s.after[name]) {
			if err != nil { // the kernel can be told only once the call has failed
				m.eventually("the mount sees what a failed call did", func() bool { return unix.Access(m.Path(name), 0) == nil })
			}
			m.holds(name, s.after[name])
			continue
		}
		m.want(err != nil && hasContent(m.bucket.Get(before[i]), s.before[before[i]]), "%q is lost or torn, and the action gave %v", name, err)
		m.holds(before[i], s.before[before[i]])
	}
	m.unmount()
	m.want(len(m.spooled("spool")) == 0, "spool files stay: %q", m.spooled("spool"))
	m.sweep(time.Now().Add(23 * time.Hour))
	m.want(m.server.Unfinished() == 0, "the parts of an upload stay")
	if slices.ContainsFunc(m.bucket.Names(), bucket.IsTemp) { // a small one has no marker, and goes when a listing meets it
		m.useClock()(25 * time.Hour)
		m.mount().list("")
		m.eventually("its removal", func() bool { return !slices.ContainsFunc(m.bucket.Names(), bucket.IsTemp) })
	}
	for _, name := range m.bucket.Names() {
		m.want(strings.HasSuffix(name, "/") || slices.Contains(before, name) || slices.Contains(after, name), "%q stays", name)
	}
}

// sweep does what a mount does each hour.
func (w *world) sweep(now time.Time) {
	client := value(gcsclient.NewClient(context.Background(), gcsclient.Options{Endpoint: w.server.Endpoint, Anonymous: true}))
	defer client.Close()
	w.ok(gcs.New(client.Bucket("data"), gcs.Options{Log: slog.Default()}).Temps().Sweep(context.Background(), now))
}
