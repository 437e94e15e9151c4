package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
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
	// A repeatable step is often too short to time once. It runs up to maxTries times, until it has taken enoughSeconds in all.
	maxTries      = 3
	enoughSeconds = 1
	// leastTouched is well above what a step needs, because the kernel does not always reuse the pages that were freed last.
	leastTouched = 4 << 30
)

// sample is one contender's figures for one step.
type sample struct {
	seconds float64
	usage
	traffic gcssim.Stats
}

// trial is a scenario with its bucket filled.
type trial struct {
	scenario
	opts    options
	service *service
	objects []*gcssim.Object
	rows    []*row // There is one row for each step.
}

func (s scenario) run(all []contender, opts options) ([]*row, error) {
	service, err := startService(s.network)
	if err != nil {
		return nil, err
	}
	defer service.Close()
	t := &trial{scenario: s, opts: opts, service: service, objects: s.fill(service.bucket)}
	if service.s3 != nil {
		err = service.s3.copy(t.objects)
	}
	if err != nil {
		return nil, err
	}
	for _, st := range s.steps {
		t.rows = append(t.rows, newRow(st.name, opts.rounds))
	}
	entrants := slices.DeleteFunc(slices.Clone(all), func(c contender) bool { return !c.suits(s) })
	for round := range opts.rounds {
		err := t.timeRound(entrants, round)
		if err != nil {
			return nil, err
		}
		if round == 0 {
			entrants = finalists(entrants, t.rows)
		}
	}
	return t.rows, nil
}

func (t *trial) timeRound(entrants []contender, round int) error {
	filled := t.service.bucket.Names()
	for i := range entrants {
		c := entrants[(i+round)%len(entrants)] // The order rotates, because the first program is slowed by untouched memory.
		if err := t.timeMount(c, round); err != nil && !c.isPeer() {
			return fmt.Errorf("%v: %w", c, err)
		} else if err != nil {
			fmt.Fprintln(os.Stderr, c, "failed:", err)
		}
		if err := t.service.keepOnly(filled); err != nil {
			return err
		}
	}
	return errors.Join(t.timeDisk(round), t.timeDownload(round))
}

func (t *trial) timeMount(c contender, round int) error {
	scratch, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	steps := c.steps(t.scenario)
	for i := range steps {
		t.rows[i].tried[c.program] = true
	}
	var m *mounted
	for i, st := range steps {
		if st.state == remounted {
			_ = m.Unmount()
		}
		if i == 0 || st.state == remounted {
			m, err = c.mount(t.scenario, t.service.seenBy(c), t.opts, filepath.Join(scratch, "mnt"))
			if err != nil {
				return err
			}
			defer m.Close()
		}
		s, err := t.timeStep(c, st, m)
		if err != nil {
			return fmt.Errorf("%s: %w", st.name, err)
		}
		t.record(i, c, round, s)
	}
	return nil
}

// record adds a sample to the ith row, and logs it.
func (t *trial) record(i int, c contender, round int, s sample) {
	t.rows[i].add(c, round, s)
	fmt.Fprintf(os.Stderr, "%s %-56s %-38s %8.3f s %5.0f MiB %6.2f CPU s  %v\n",
		time.Now().Format(time.TimeOnly), t.rows[i].step, c, s.seconds, s.peakMiB, s.cpu.Seconds(), s.traffic)
}

func (t *trial) timeStep(c contender, st step, m *mounted) (s sample, err error) {
	defer time.AfterFunc(stepTimeout, m.Kill).Stop()
	t.levelMachine(st)
	if c.program == cistern && t.opts.profiles != "" {
		wait := writeProfiles(m.Process, filepath.Join(t.opts.profiles, fileName(st.name)))
		defer func() { err = errors.Join(err, wait()) }()
	}
	service := t.service.seenBy(c)
	service.Take()
	before := m.Usage()
	times, err := t.tries(st, m.Dir, func() {
		for _, o := range t.objects {
			mounttest.DropPages(m.Path(o.Name))
		}
		if st.state == onDevice {
			dropPagesUnder(cacheOf(m.Dir))
		}
	})
	if c.isPeer() && st == t.steps[len(t.steps)-1] {
		s.traffic = service.Take()
	} else { // Background work counts towards Cistern's CPU time, and must not slow the next step down.
		s.traffic = service.Settle()
	}
	if err != nil {
		return s, err
	}
	s.seconds, s.usage = slices.Min(times), m.Usage()
	s.cpu = (s.cpu - before.cpu) / time.Duration(len(times))
	return s, nil
}

// levelMachine keeps what ran earlier from slowing a step down.
func (t *trial) levelMachine(st step) {
	syscall.Sync()
	if bytes := t.amount(st.load); st.state == cold && bytes >= 256<<20 {
		// A step may hold its data in the file cache, in the mount's page cache and in buffers.
		touchMemory(int(min(max(3*bytes, leastTouched), totalMemory()/2)))
	}
}

func dropPagesUnder(dir string) {
	for _, path := range walk(dir) {
		mounttest.DropPages(path)
	}
}

// tries runs a step on the files under root, and returns the seconds of each try.
func (t *trial) tries(st step, root string, dropPages func()) (times []float64, err error) {
	for total := 0.0; len(times) == 0 || st.repeatable() && len(times) < maxTries && total < enoughSeconds; {
		if st.state == onDisk || st.state == onDevice {
			dropPages()
		}
		seconds, err := t.timeLoad(st.load, root)
		if err != nil {
			return nil, err
		}
		times = append(times, seconds)
		total += seconds
	}
	return times, nil
}

// timeLoad runs a load in a process of its own, and checks that it did all of its work.
func (t *trial) timeLoad(l load, root string) (seconds float64, err error) {
	path, written := filepath.Join(root, t.top()), strconv.FormatInt(t.written, 10)
	cmd := again(roleLoad, string(l), path, strconv.Itoa(t.files), written)
	switch {
	case l == python:
		cmd = exec.Command(t.opts.python, "-c", pythonEpoch, path)
	case l.usesTorch():
		cmd = torchCommand(t.opts, string(l), path, written)
	}
	var complaints bytes.Buffer
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		return 0, fmt.Errorf("%w: %.2000s", err, bytes.TrimSpace(complaints.Bytes()))
	}
	var amount int64
	if _, err := fmt.Sscan(string(out), &seconds, &amount); err != nil || amount != t.amount(l) {
		return 0, fmt.Errorf("the load covered %d of %d", amount, t.amount(l))
	}
	return seconds, nil
}
