package e2e

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const shortStallTimeout = "--read-stall-min-req-timeout=200ms"

func TestReadsRideOutEveryTransientFault(t *testing.T) {
	w := newWorld(t)
	m := w.mount(w.cached, shortStallTimeout)
	for i, fault := range []gcssim.Fault{gcssim.Unavailable, gcssim.Throttled, gcssim.CutBody, gcssim.Stall, gcssim.StallBody} {
		w.every(3, gcssim.Read, fault)
		m.reads(w.bucket.PutSynthetic(string(rune('a'+i)), 5000), w.bucket.PutSynthetic(string(rune('A'+i)), 3*mib))
	}
}

func TestDamageInTransit(t *testing.T) {
	w := newWorld(t)
	for _, flags := range []string{"", w.cached} {
		small, large := w.bucket.PutSynthetic("small", mib), w.bucket.PutSynthetic("large", 4*mib)
		m := w.mount(flags)
		w.once(gcssim.Read, gcssim.FlipByte)
		m.reads(small)

		w.once(gcssim.Read, gcssim.FlipByte)
		if got, err := os.ReadFile(m.Path("large")); err == nil {
			w.same("a read to the end that succeeded", got, large.Bytes())
		}
		w.eventually("the file can be read again", func() bool {
			got, err := os.ReadFile(m.Path("large"))
			return err == nil && bytes.Equal(got, large.Bytes())
		})
	}
}

func TestRefusedReadIsAnErrorAndNotAnEmptyFile(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("f", 10)
	m := w.mount()
	w.every(1, gcssim.Read, gcssim.Forbidden)
	_, err := os.ReadFile(m.Path("f"))
	w.fails(err, syscall.EACCES)
	w.server.SetFaults(nil)
	m.reads(o)
}

func TestOutage(t *testing.T) {
	w := newWorld(t)
	cached, other := w.bucket.PutSynthetic("cached", 2*mib), w.bucket.PutSynthetic("other", 100)
	m := w.mount(w.cached, "--retry-deadline=300ms")
	m.lists("", "cached", "other")
	m.reads(cached)
	m.awaitCached(cached)

	w.server.SetFaults(func(gcssim.Request) gcssim.Fault { return gcssim.Stall })
	m.rereads(cached)
	_, err := os.ReadFile(m.Path("other"))
	w.fails(err, syscall.EIO)
	_, err = os.Stat(m.Path("unknown/f"))
	w.want(err != nil, "an unknown name was found")
	w.ok(m.Control().Status(context.Background(), control.StatusRequest{List: true}, func(s control.Status) {
		w.want(!s.Complete && s.Files == 2 && s.CachedBytes == cached.Size, "the status is %+v", s)
	}))

	w.server.SetFaults(nil)
	w.eventually("the mount recovers", func() bool {
		_, err := os.ReadFile(m.Path("other"))
		return err == nil
	})
	m.reads(other)
}

func TestWaitingCallerCanBeKilledButIsNotInterrupted(t *testing.T) {
	t.Parallel()
	for name, kind := range map[string]gcssim.Kind{"read": gcssim.Read, "lookup": gcssim.Stat} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			o := w.bucket.PutSynthetic("f", 100)
			m := w.mount("--metadata-cache-ttl-secs=0", "--enable-read-stall-retry=false")
			for _, signal := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGTERM} {
				mounttest.DropPages(m.Path("f"))
				arrived, release := w.hold(kind)
				var out bytes.Buffer
				// dd handles SIGUSR1, and a direct read waits in the caller's own thread.
				dd := exec.Command("dd", "if="+m.Path("f"), "iflag=direct", "bs=4k")
				dd.Stdout = &out
				w.ok(dd.Start())
				<-arrived
				w.ok(dd.Process.Signal(signal))
				if signal == syscall.SIGTERM {
					w.want(dd.Wait() != nil, "dd outlived its signal")
					release()
					continue
				}
				release()
				w.ok(dd.Wait())
				w.same("after a handled signal", out.Bytes(), o.Bytes())
				o = w.bucket.PutSynthetic("f", 100)
			}
		})
	}
}
