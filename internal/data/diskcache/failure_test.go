package diskcache

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// scene is an action on a cache, whose every change to the disk is made to go wrong in turn.
type scene struct {
	limit  int64
	before []item // stored beforehand
	target item
	calls  []string // that the action must reach
}

func TestFailureAtEveryStep(t *testing.T) {
	small, large := series("small", 3, 100<<10), series("large", 2, largeSize)
	for title, s := range map[string]scene{
		"small download":    {roomy, nil, small[0], []string{"create", "mkdir", "ledger", "write"}},
		"segment download":  {roomy, nil, small[0].segmented(), []string{"create", "size", "write", "slot"}},
		"download and seal": {roomy, nil, large[0], []string{"size", "write", "slot", "sync", "rename", "cut"}},
		"small eviction":    {limitFor(2, 100<<10), small[:2], small[2], []string{"unlink"}},
		"sealed eviction":   {limitFor(1, largeSize), large[:1], newItem("b", SmallSize).inFirstShard(), []string{"unlink"}},
	} {
		calls := s.play(t, func(int) error { return nil })
		for _, call := range s.calls {
			if !slices.Contains(calls, call) {
				t.Errorf("%s makes the calls %q, without %q", title, calls, call)
			}
		}
		for step, call := range calls {
			for manner, fault := range faultsAt(step) {
				t.Run(fmt.Sprintf("%s/%d %s/%s", title, step, call, manner), func(t *testing.T) { s.play(t, fault) })
			}
		}
	}
}

func faultsAt(step int) map[string]func(int) error {
	return map[string]func(int) error{
		"fails once": func(at int) error {
			if at == step {
				return unix.EIO
			}
			return nil
		},
		"fails from then on": func(at int) error {
			if at >= step {
				return unix.ENOSPC
			}
			return nil
		},
		"is killed": func(at int) error { //nolint:unparam // the table fixes its signature
			if at == step {
				runtime.Goexit() // what is deferred only drops locks and descriptors, as the kernel would
			}
			return nil
		},
	}
}

// play returns the calls that the action made.
func (s scene) play(t *testing.T, fault func(step int) error) (calls []string) {
	c := start(t, Options{Dir: t.TempDir(), Limit: s.limit})
	mustStore(t, c, s.before...)
	c.opts.Fail = func(call string) error {
		calls = append(calls, call)
		return fault(len(calls) - 1)
	}
	survived := make(chan bool, 1)
	go func() {
		defer close(survived)
		s.act(c)
		survived <- true
	}()
	alive := <-survived
	c.opts.Fail = nil
	if alive {
		s.wantRightBytes(t, c)
	}
	c.Close()
	if allocated, _ := onDisk(t, c); allocated > s.limit {
		t.Errorf("the cache takes %d bytes of %d", allocated, s.limit)
	}
	s.wantRecovery(t, c)
	return calls
}

// act stores the target. Its errors are expected; what counts is the state that they leave.
func (s scene) act(c *Cache) {
	if !s.target.Small() {
		_ = store(c, s.target)
	} else if claim, _ := c.ClaimSmall(s.target.Key, make([]byte, s.target.size)); claim != nil {
		defer func() { _ = claim.file.Close() }()
		_ = claim.Write(s.target.data)
	}
}

func (s scene) wantRightBytes(t *testing.T, c *Cache) {
	for _, it := range append([]item{s.target}, s.before...) {
		hits(t, c, it)
		if file := c.Hold(it.Key); file != nil {
			got, err := io.ReadAll(file)
			check(t, errors.Join(err, file.Close()))
			wantEqual(t, "the held file is the content", bytes.Equal(got, it.data), true)
		}
	}
}

func (s scene) wantRecovery(t *testing.T, old *Cache) {
	_, entries := onDisk(t, old)
	for _, path := range entries {
		check(t, os.Chtimes(path, time.Time{}, time.Now().Add(-2*abandonedAfter)))
	}
	c := beside(t, old)
	wantBalanced(t, c)
	_, entries = onDisk(t, c)
	for _, path := range entries {
		if info, err := os.Stat(path); err != nil || info.Size() == 0 {
			t.Errorf("%s was left empty (%v)", path, err)
		}
	}
	s.wantRightBytes(t, c)
	mustStore(t, c, s.target)
	wantCached(t, c, s.target)
	c.settleShards()
	wantBalanced(t, c)
	report, err := Verify(t.Context(), c.opts.Dir)
	check(t, err)
	wantEqual(t, "damaged entries", report.Damaged, 0)
}
