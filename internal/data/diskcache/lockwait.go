package diskcache

import (
	"errors"
	"sync/atomic"
	"time"
)

// ledgerTimeout outlasts any holder that is running. One that is stopped costs this once.
const ledgerTimeout = 2 * time.Second

var errLedgerHeld = errors.New("a stopped process holds the cache's ledger")

// lockWait waits for a lock that is held only briefly. It polls for another process's release, and is told of this one's.
type lockWait struct {
	timedOut atomic.Bool                   // the last wait did, so the next one tries only once
	release  atomic.Pointer[chan struct{}] // it is closed by the next release, and nil until somebody waits
}

func (w *lockWait) retry(lock func() error) error {
	start := time.Now()
	var released <-chan struct{}
	for pause := 10 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		if err := lock(); !errors.Is(err, ErrBusy) {
			w.timedOut.Store(false)
			return err
		}
		if w.timedOut.Load() || time.Since(start) > ledgerTimeout {
			w.timedOut.Store(true)
			return errLedgerHeld
		}
		if released != nil {
			select {
			case <-released:
			case <-time.After(pause):
			}
		}
		released = w.nextRelease() // A try follows, so a release that has just happened is not missed.
	}
}

func (w *lockWait) nextRelease() <-chan struct{} {
	fresh := make(chan struct{})
	for {
		first := w.release.CompareAndSwap(nil, &fresh)
		if first {
			return fresh
		}
		if shared := w.release.Load(); shared != nil {
			return *shared
		}
	}
}

// wake is called after this process has released a lock.
func (w *lockWait) wake() {
	if released := w.release.Swap(nil); released != nil {
		close(*released)
	}
}
