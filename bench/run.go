package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/cistern-fs/cistern/internal/gcstest"
	"github.com/cistern-fs/cistern/internal/mounttest"
)

const (
	stepLimit = 5 * time.Minute
	// A step that changes no cache is short, so it is repeated and its best time counts.
	repeats = 3
)

// sample is one contender's figures for one step.
type sample struct {
	seconds, peakMiB float64
	cpu              time.Duration
	traffic          gcstest.Stats
}

// trial is a scenario with its bucket filled.
type trial struct {
	scenario
	opts    options
	server  *gcstest.Server
	objects []*gcstest.Object
	rows    []*row // one for each step
}

func (s scenario) run(contenders []contender, opts options) ([]*row, error) {
	server, err := gcstest.Start()
	if err != nil {
		return nil, err
	}
	defer server.Close()
	server.SetShape(gcstest.Regional)
	bucket := server.Bucket(bucketName)
	t := &trial{scenario: s, opts: opts, server: server, objects: s.fill(bucket)}
	for _, st := range s.steps {
		t.rows = append(t.rows, newRow(st.name, opts.rounds))
	}
	filled := bucket.Names()
	for round := range opts.rounds {
		for i := range contenders {
			c := contenders[(i+round)%len(contenders)] // whoever goes first pays for touching fresh memory
			if s.steps[0].load == writeBig && c.program == rclone {
				continue // its close does not promise that the bucket holds the file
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
		if err := t.timeDisk(round); err != nil {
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
			if m, err = mounttest.Start(c.command(t.scenario, t.server.Endpoint, dir, filepath.Join(scratch, "cache")), dir, t.server.Host); err != nil {
				return err
			}
			defer m.Kill()
		}
		s, err := t.timeStep(c, st, m)
		if err != nil {
			return fmt.Errorf("%s: %w", st.name, err)
		}
		fmt.Fprintf(os.Stderr, "%-20s %-16s %8.3f s %5.0f MiB %6.2f CPU s  %v\n", st.name, c, s.seconds, s.peakMiB, s.cpu.Seconds(), s.traffic)
		t.rows[i].add(c.program, round, s)
	}
	return nil
}

func (t *trial) timeStep(c contender, st step, m *mounttest.Process) (s sample, err error) {
	defer time.AfterFunc(stepLimit, m.Kill).Stop()
	if c.program == cistern && t.opts.profiles != "" {
		saved := saveProfiles(m, filepath.Join(t.opts.profiles, st.name))
		defer func() { err = errors.Join(err, saved()) }()
	}
	before := m.Usage()
	s.seconds, err = t.best(st, m.Dir, func() {
		for _, o := range t.objects {
			mounttest.DropPages(m.Path(o.Name))
		}
	})
	s.traffic = t.server.Settle()
	after := m.Usage()
	s.peakMiB, s.cpu = after.PeakMiB, (after.CPU-before.CPU)/time.Duration(st.tries())
	syscall.Sync()
	return s, err
}

func (st step) tries() int {
	if st.state == warm || st.state == onDisk {
		return repeats
	}
	return 1
}

// timeDisk times the limit: the same files, in the page cache of the file system under the cache.
func (t *trial) timeDisk(round int) error {
	if !slices.ContainsFunc(t.steps, func(st step) bool { return st.tries() > 1 }) {
		return nil
	}
	dir, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	for _, o := range t.objects {
		if err := writeObject(filepath.Join(dir, o.Name), o); err != nil {
			return err
		}
	}
	syscall.Sync()
	for i, st := range t.steps {
		if st.tries() > 1 {
			seconds, err := t.best(st, dir, func() {})
			if err != nil {
				return err
			}
			t.rows[i].add(disk, round, sample{seconds: seconds})
		}
	}
	return nil
}

func writeObject(path string, o *gcstest.Object) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(o.WriteRange(file, 0, o.Size), file.Close())
}

func (t *trial) best(st step, root string, dropPages func()) (float64, error) {
	times := make([]float64, st.tries())
	for i := range times {
		if st.state == onDisk {
			dropPages()
		}
		out, err := again(roleLoad, string(st.load), filepath.Join(root, top)).CombinedOutput()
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
