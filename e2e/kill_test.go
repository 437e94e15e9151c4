package e2e

import (
	"bytes"
	"context"
	"flag"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

var (
	kills    = flag.Int("kills", 8, "how often TestKills kills a mount")
	killSeed = flag.Uint64("kills.seed", 1, "the seed of TestKills")
)

// victim is a mount with a reader.
type victim struct {
	*mounted
	doomed atomic.Bool
	reads  atomic.Int64
	done   sync.WaitGroup
}

func TestKills(t *testing.T) {
	const limit = 32 * mib
	w := newWorld(t)
	objects := append(w.fill("small%02d", 60, 200*kib), w.fill("large%d", 8, 5*mib+7)...)
	objects = append(objects, w.bucket.PutSynthetic("huge", 48*mib))
	random := rand.New(rand.NewPCG(*killSeed, 0))
	var verified atomic.Int64
	start := func() *victim {
		v := &victim{mounted: w.mount(w.cached, "--file-cache-max-size-mb=32", []string{"", readOnly}[random.IntN(2)])}
		choices := rand.New(rand.NewPCG(random.Uint64(), 0))
		v.done.Go(func() {
			for ; !v.doomed.Load() && !t.Failed(); v.reads.Add(1) {
				verified.Add(v.readSome(choices, objects))
			}
		})
		return v
	}
	end := func(v *victim) {
		v.doomed.Store(true)
		v.kill()
		v.done.Wait()
	}
	advance := func(v *victim, reads int64) {
		goal := v.reads.Load() + reads
		w.eventually("a reader gets on", func() bool { return v.reads.Load() >= goal })
	}
	victims, stops, peak := []*victim{start(), start(), start()}, 0, int64(0)
	defer func() {
		for _, v := range victims {
			end(v)
		}
	}()
	for range *kills {
		i := random.IntN(3)
		advance(victims[i], 1+random.Int64N(6))
		time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond) // to land anywhere within a read
		if random.IntN(4) == 0 {
			stops++
			victims[i].Signal(syscall.SIGSTOP)
			advance(victims[(i+1)%3], 3)
			advance(victims[(i+2)%3], 3)
		}
		for _, v := range victims {
			v.Signal(syscall.SIGSTOP) // so that the directory holds still while it is measured
		}
		peak = max(peak, settledDiskUse(w.path("cache")))
		w.want(peak <= limit, "the cache takes %d bytes", peak)
		dying := victims[i]
		dying.doomed.Store(true)
		dying.Signal(syscall.SIGKILL)
		for _, v := range victims {
			v.Signal(syscall.SIGCONT)
		}
		end(dying)
		victims[i] = start()
	}
	for _, v := range victims {
		end(v)
	}
	report := value(diskcache.Verify(context.Background(), w.path("cache")))
	w.mount(w.cached, "--file-cache-max-size-mb=32").reads(objects...)
	t.Logf("%d kills, %d stops, %d MiB verified, at most %.1f MiB on disk, then %+v", *kills, stops, verified.Load()/mib, float64(peak)/mib, report)
}

// settledDiskUse allows for a stop that has yet to take effect: a walk could count both an evicted entry and its successor.
func settledDiskUse(dir string) int64 {
	for last := int64(-1); ; {
		now := mounttest.DiskUse(dir)
		if now == last {
			return now
		}
		last = now
	}
}

// readSome returns how many bytes it has verified. Only a doomed mount may fail.
func (v *victim) readSome(random *rand.Rand, objects []*gcssim.Object) int64 {
	o := objects[random.IntN(len(objects))]
	if random.IntN(3) == 0 {
		o = objects[len(objects)-1-random.IntN(9)]
	}
	off := random.Int64N(o.Size) * random.Int64N(2)
	got := make([]byte, min(o.Size-off, 6*mib))
	// A descriptor that the poller knew would stop the whole process while its mount is stopped.
	fd, err := unix.Open(v.Path(o.Name), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		file := os.NewFile(uintptr(fd), o.Name)
		defer file.Close()
		_ = unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED)
		_, err = file.ReadAt(got, off)
	}
	switch {
	case err == nil && bytes.Equal(got, o.Range(off, int64(len(got)))):
		return int64(len(got))
	case err == nil:
		v.t.Errorf("%s is wrong at or after offset %d", o.Name, off)
	case !v.doomed.Load():
		v.t.Errorf("reading %s: %v", o.Name, err)
	}
	return 0
}
