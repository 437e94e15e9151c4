package e2e

import (
	"bufio"
	"encoding/json"
	"strings"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestWarmStopsAtCtrlC(t *testing.T) {
	w := newWorld(t)
	w.fill("d/%03d", 500, 100)
	m := w.mount(w.cached)
	arrived, release := w.hold(gcssim.Read)
	var out strings.Builder
	warm := w.command("warm", m.Dir)
	warm.Stdout = &out
	w.ok(warm.Start())
	<-arrived
	w.ok(warm.Process.Signal(syscall.SIGINT))
	_ = warm.Wait()
	w.want(warm.ProcessState.ExitCode() == 130 && strings.Contains(out.String(), "stopped"), "got %v: %s", warm.ProcessState, &out)
	m.status()
	release()
	s := w.server.Settle()
	w.want(s.Reads < 250, "the warm went on: %v", s)
}

func TestStatusWatchFollowsTheCache(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("d/f", 100)
	m := w.mount(w.cached)
	watch := w.command("status --watch --json", m.Path("d"))
	reports := bufio.NewScanner(value(watch.StdoutPipe()))
	w.ok(watch.Start())
	for s := (control.Status{}); s.CachedBytes == 0; m.reads(o) {
		w.want(reports.Scan(), "the watch ended")
		w.ok(json.Unmarshal(reports.Bytes(), &s))
	}
	w.ok(watch.Process.Signal(syscall.SIGINT))
	w.ok(watch.Wait())
}

func TestStatusEscapesNamesAndAdvisesAThrashingCache(t *testing.T) {
	w := newWorld(t)
	objects := w.fill("\x1b[31m/%02d", 40, 200*kib)
	m := w.mount(w.cached, "--file-cache-max-size-mb=2")
	m.reads(objects...)
	out := string(w.run(w.command("status", m.Path("\x1b[31m"))))
	w.want(!strings.Contains(out, "\x1b") && strings.Contains(out, "--file-cache-eviction=epoch"), "got\n%q", out)
}
