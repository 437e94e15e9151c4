package fusefs

import (
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const deadline = 32 * time.Second

func withDeadline(s *setup) { s.Deadline = deadline }

// lookupTakes checks the errno of a lookup, and how much of synctest's time it takes.
func (k *kernel) lookupTakes(interrupt <-chan struct{}, errno syscall.Errno, want time.Duration) {
	k.Helper()
	start := time.Now()
	k.gives(k.fs.Lookup(interrupt, k.header(root), "f", new(fuse.EntryOut)), errno)
	if took := time.Since(start); took != want {
		k.Errorf("the lookup took %v, want %v", took, want)
	}
}

func TestOutageFailsACallAtItsDeadlineAndItsRepeatSooner(t *testing.T) {
	withKernel(t, func(k *kernel) {
		began := time.Now()
		k.fs.opts.Outage = func() (time.Time, bool) { return began, true }
		k.fail(buckettest.Fate{HoldBefore: k.Context().Done()})
		k.lookupTakes(nil, syscall.EIO, deadline)
		k.lookupTakes(nil, syscall.EIO, deadline/repeatDivisor)
		time.Sleep(repeatWindow)
		k.lookupTakes(nil, syscall.EIO, deadline)
	}, withDeadline)
}

func TestSlowAnswerOutlastsTheDeadlineAndAHandledSignal(t *testing.T) {
	withKernel(t, func(k *kernel) {
		signalled := make(chan struct{})
		close(signalled)
		k.fail(buckettest.Fate{Before: 2 * deadline})
		k.lookupTakes(signalled, 0, 2*deadline)
	}, withDeadline)
}

func TestInterruptEndsACallOnceTheKernelIsGone(t *testing.T) {
	withKernel(t, func(k *kernel) {
		signalled := make(chan struct{})
		close(signalled)
		k.must(k.fs.device.Close())
		k.fail(buckettest.Fate{HoldBefore: k.Context().Done()})
		k.lookupTakes(signalled, syscall.EINTR, 0)
	})
}

func TestWaitsShowWhileTheyLastAndNoLonger(t *testing.T) {
	for name, begin := range map[string]func(k *kernel) func() fuse.Status{
		"lookup": func(k *kernel) func() fuse.Status {
			return func() fuse.Status { return k.fs.Lookup(nil, k.header(root), "f", new(fuse.EntryOut)) }
		},
		"flush": func(k *kernel) func() fuse.Status { return k.create("new").flush },
	} {
		withKernel(t, func(k *kernel) {
			call, answer, done := begin(k), make(chan struct{}), make(chan fuse.Status)
			k.fail(buckettest.Fate{HoldBefore: answer})
			go func() { done <- call() }()
			time.Sleep(5 * reportPeriod / 2)
			during := k.fs.opts.Waits.Report().Anything
			close(answer)
			k.ok(<-done)
			time.Sleep(5 * reportPeriod)
			if after := k.fs.opts.Waits.Report().Anything; during != 2*reportPeriod || after != 5*reportPeriod/2 {
				k.Errorf("%s: %v showed during the wait, and %v after it", name, during, after)
			}
		})
	}
}
