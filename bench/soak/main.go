// Command soak runs 64 readers and writers on four supervised mounts that share one small cache. Meanwhile
// the bucket fails one request in twenty, the network is cut, the cache disk freezes and fails, and three of
// the mounts have their servers killed. It verifies every byte, and fails if a mount keeps growing,
// or if the cache exceeds its limit, shrinks, or disagrees with its ledger.
// It needs root, a loop device and mkfs.ext4.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/app/cli"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const (
	readers, writers = 48, 16
	cacheMiB         = 96
	faultShare       = 0.05
	samples          = 30
)

// writeBackMount is an index of mountFlags.
const writeBackMount = 2

// mountFlags gives each mount a different way to read or write. The last mount's server is never killed, so that a leak would show.
var mountFlags = [][]string{
	{"-o", "ro", "--kernel-read-path=passthrough"},
	{"--file-cache-eviction=epoch", "--kernel-list-cache-ttl-secs=5"},
	{"--write-back"},
	{"--write-parallel-uploads=4", "--metadata-cache-ttl-secs=2"},
}

func main() {
	if os.Args[0] == "cistern" {
		os.Exit(cli.Main(os.Args, mount.Hooks{}))
	}
	duration := flag.Duration("duration", 20*time.Minute, "how long to run")
	seed := flag.Uint64("seed", 1, "the random seed for the operations and the faults")
	kills := flag.Int("kills", 200, "how often a server is killed")
	useS3 := flag.Bool("s3", false, "mount a bucket on MinIO, in place of the simulator of Cloud Storage")
	flag.Parse()
	err := run(plan{*duration, *seed, *kills, *useS3})
	if err != nil {
		fmt.Fprintln(os.Stderr, "soak:", err)
		os.Exit(1)
	}
}

type plan struct {
	duration time.Duration
	seed     uint64
	kills    int
	useS3    bool
}

func run(p plan) error {
	server, err := gcssim.Start()
	if err != nil {
		return err
	}
	defer server.Close()
	server.SetShape(gcssim.Regional)
	dir, err := os.MkdirTemp("", "cistern-soak")
	if err != nil {
		return err
	}
	w := newWorld(server, filepath.Join(dir, "cache"))
	if p.useS3 {
		copied, err := copyToS3(w)
		if err != nil {
			return err
		}
		defer copied.Close()
		w.store = copied
	}
	w.disk, err = mounttest.NewDisk(w.cache, 4*cacheMiB)
	if err != nil {
		return err
	}
	defer w.disk.Close()
	for i, flags := range mountFlags {
		point := filepath.Join(dir, fmt.Sprint("mnt", i))
		args := slices.Concat([]string{"cistern", "--foreground", "--supervise", "--temp-dir=" + dir, "--cache-dir=" + w.cache, fmt.Sprint("--file-cache-max-size-mb=", cacheMiB)},
			flags, w.store.mountArgs(), []string{point})
		m, err := mounttest.Start(&exec.Cmd{Path: "/proc/self/exe", Args: args}, point, server.Host)
		if err != nil {
			return err
		}
		defer m.Unmount() //nolint:errcheck // This cleans up after a failure. A successful run has already unmounted.
		w.mounts = append(w.mounts, m)
	}
	w.store.SetFaults(faults(p.seed))
	err = w.soak(p)
	if err != nil {
		return fmt.Errorf("%w; the logs are in %s", err, dir)
	}
	for _, m := range w.mounts {
		err = errors.Join(err, m.Unmount())
	}
	if err == nil {
		fmt.Printf("passed: %d operations, %.1f GiB verified, %d requests\n", w.operations.Load(), float64(w.verified.Load())/(1<<30), w.store.Take().Requests())
		fmt.Println(&w.disruptions)
	}
	return errors.Join(err, w.disk.Close(), os.RemoveAll(dir))
}

func (w *world) soak(p plan) error {
	duration, seed := p.duration, p.seed
	timed, cancel := context.WithTimeout(context.Background(), duration)
	defer cancel()
	group, ctx := errgroup.WithContext(timed)
	for id := range readers + writers {
		random := rand.New(rand.NewPCG(seed, uint64(id)))
		operation := (&reader{world: w, random: random}).step
		if id < writers {
			operation = w.newWriter(id, random).step
		}
		group.Go(func() error { return w.repeat(ctx, operation) })
	}
	group.Go(func() error { return w.killServers(ctx, p) })
	group.Go(func() error { return w.disruptInTurn(ctx) })
	var history []usage
	var cacheHistory []cacheUse
	group.Go(func() error {
		for tick := time.Tick(duration / samples); ; {
			select {
			case <-ctx.Done():
				return nil
			case <-tick:
			}
			cache, err := w.measureCache()
			if err != nil {
				return err
			}
			history, cacheHistory = append(history, w.usage()), append(cacheHistory, cache)
			fmt.Printf("%9d operations  %v  %v\n", w.operations.Load(), history[len(history)-1], cache)
			if err := cache.check(); err != nil {
				return err
			}
		}
	})
	if err := group.Wait(); err != nil {
		return err
	}
	return errors.Join(flat(history), staysFull(cacheHistory), w.awaitExactLedger())
}

func faults(seed uint64) func(gcssim.Request) gcssim.Fault {
	random := rand.New(rand.NewPCG(seed, readers+writers))
	quick := []gcssim.Fault{gcssim.Unavailable, gcssim.Throttled, gcssim.CutBody, gcssim.LoseReply, gcssim.EmptyPage, gcssim.FlipByte}
	return func(r gcssim.Request) gcssim.Fault {
		fault := quick[random.IntN(len(quick))]
		switch draw := random.Float64() / faultShare; {
		case draw >= 1:
			return gcssim.None
		case draw < 0.01:
			return gcssim.Stall
		case draw < 0.02:
			return gcssim.StallBody
		case fault == gcssim.FlipByte && r.Kind == gcssim.Read && !strings.HasPrefix(r.Object, smallDir):
			return gcssim.CutBody // A range has no checksum, so no client could detect this before the end of the file.
		}
		return fault
	}
}
