package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const (
	stepTimeout = 5 * time.Minute
	// A step that changes no cache is short, so it is repeated and its best time counts.
	repeats      = 3
	zonalLatency = time.Millisecond
)

// sample is one contender's figures for one step.
type sample struct {
	seconds, peakMiB float64
	cpu              time.Duration
	traffic          gcssim.Stats
}

// trial is a scenario with its bucket filled.
type trial struct {
	scenario
	opts    options
	server  *gcssim.Server
	objects []*gcssim.Object
	rows    []*row // There is one row for each step.
}

func (s scenario) run(contenders []contender, opts options) ([]*row, error) {
	server, err := gcssim.Start()
	if err != nil {
		return nil, err
	}
	defer server.Close()
	newBucket, shape := server.Bucket, gcssim.Regional
	if s.access == zonalOverGRPC {
		newBucket, shape.Latency = server.ZonalBucket, zonalLatency
	}
	server.SetShape(shape)
	bucket := newBucket(bucketName)
	t := &trial{scenario: s, opts: opts, server: server, objects: s.fill(bucket)}
	for _, st := range s.steps {
		t.rows = append(t.rows, newRow(st.name, opts.rounds))
	}
	filled := bucket.Names()
	for round := range opts.rounds {
		for i := range contenders {
			c := contenders[(i+round)%len(contenders)] // The order rotates, because the first program is slowed by untouched memory.
			if !c.suits(s) {
				continue
			}
			if err := t.timeMount(c, round); err != nil && c.program == cistern {
				return nil, err
			} else if err != nil {
				fmt.Fprintln(os.Stderr, c, "failed:", err)
			}
			for _, name := range bucket.Names() {
				if _, found := slices.BinarySearch(filled, name); !found {
					bucket.Delete(name)
				}
			}
		}
		err := errors.Join(t.timeDisk(round), t.timeDownload(round))
		if err != nil {
			return nil, err
		}
	}
	return t.rows, nil
}

func (t *trial) timeMount(c contender, round int) error {
	scratch, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	dir := filepath.Join(scratch, "mnt")
	var m *mounttest.Process
	for i, st := range t.steps {
		if st.state == remounted {
			_ = m.Unmount()
		}
		if i == 0 || st.state == remounted {
			if m, err = mounttest.Start(c.command(t.scenario, t.server, dir, filepath.Join(scratch, "cache")), dir, t.server.Host); err != nil {
				return err
			}
			defer m.Kill()
		}
		s, err := t.timeStep(c, st, m)
		if err != nil {
			return fmt.Errorf("%s: %w", st.name, err)
		}
		fmt.Fprintf(os.Stderr, "%-56s %-38s %8.3f s %5.0f MiB %6.2f CPU s  %v\n", st.name, c, s.seconds, s.peakMiB, s.cpu.Seconds(), s.traffic)
		t.rows[i].add(c.program, round, s)
	}
	return nil
}

func (t *trial) timeStep(c contender, st step, m *mounttest.Process) (s sample, err error) {
	defer time.AfterFunc(stepTimeout, m.Kill).Stop()
	if c.program == cistern && t.opts.profiles != "" {
		wait := writeProfiles(m, filepath.Join(t.opts.profiles, fileName(st.name)))
		defer func() { err = errors.Join(err, wait()) }()
	}
	if st.state == cold && t.amount(st.load) >= 256<<20 {
		touchMemory(4 << 30)
	}
	before := m.Usage()
	s.seconds, err = t.best(st, m.Dir, func() {
		for _, o := range t.objects {
			mounttest.DropPages(m.Path(o.Name))
		}
		if st.state == onDevice {
			dropPagesUnder(filepath.Join(filepath.Dir(m.Dir), "cache"))
		}
	})
	s.traffic = t.server.Settle()
	after := m.Usage()
	s.peakMiB, s.cpu = after.PeakMiB, (after.CPU-before.CPU)/time.Duration(st.tries())
	syscall.Sync()
	return s, err
}

func (st step) tries() int {
	if st.state != cold && st.state != remounted {
		return repeats
	}
	return 1
}

func dropPagesUnder(dir string) {
	for _, path := range walk(dir) {
		mounttest.DropPages(path)
	}
}

func (t *trial) best(st step, root string, dropPages func()) (float64, error) {
	times := make([]float64, st.tries())
	for i := range times {
		if st.state == onDisk || st.state == onDevice {
			dropPages()
		}
		out, err := again(roleLoad, string(st.load), filepath.Join(root, top), strconv.Itoa(t.files)).CombinedOutput()
		if err != nil {
			return 0, fmt.Errorf("%w: %s", err, bytes.TrimSpace(out))
		}
		var amount int64
		if _, err := fmt.Sscan(string(out), &times[i], &amount); err != nil || amount != t.amount(st.load) {
			return 0, fmt.Errorf("the load covered %d of %d", amount, t.amount(st.load))
		}
	}
	return slices.Min(times), nil
}
