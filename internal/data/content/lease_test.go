package content

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestSlowDownloadIsTakenOver(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		others := f.in(w.beside())
		w.always(buckettest.Fate{Before: time.Minute})
		slow := make(chan error, 1)
		go func() { slow <- f.Load(w.Context(), noProgress) }()
		synctest.Wait()
		w.bucket.SetRule(nil)
		w.within(maxClaimWait, others.load)
		w.ok(<-slow)
		f.readAll()
	})
}

func TestSlowDownloadThatNobodyWaitsForIsStored(t *testing.T) {
	forEachSize(t, func(w *world, size int) {
		f := w.put("f", size)
		w.always(buckettest.Fate{Before: 2 * leaseTime})
		f.load()
		w.downloaded(f.Size)
	})
}
