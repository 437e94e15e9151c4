package content

import (
	"cmp"
	"context"
	"math"
	"runtime"

	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket/streams"
)

const (
	// The downloads with which loads begin, before anything has been measured.
	initialLargePerCore   = 4
	initialLargeDownloads = 32 // at most
	initialSmallDownloads = 64
	// usualAheadDownloads is enough for one reader, whose own speed is the limit from there on.
	usualAheadDownloads = 16
)

// slots bounds the downloads that no reader is waiting for yet.
type slots struct {
	all *semaphore.Weighted
	// loads is the share of all that loads may take, which leaves the rest to read-ahead.
	loads *semaphore.Weighted
	// Within that share, the limiters find how many downloads are of use. Small files wait for latency and
	// large ones for bandwidth, so they are measured apart.
	small, large *streams.Limiter
}

// newSlots takes how many buffers the downloads of loads may hold, at one each.
func newSlots(limit, buffers int64) slots {
	forLoads := limit - limit/4
	most := int(max(min(forLoads, buffers), 1))
	return slots{
		all: semaphore.NewWeighted(limit), loads: semaphore.NewWeighted(forLoads),
		small: streams.NewLimiter(initialSmallDownloads, most), large: streams.NewLimiter(min(initialLargePerCore*runtime.GOMAXPROCS(0), initialLargeDownloads), most),
	}
}

func (s *slots) limiterFor(o *Object) *streams.Limiter {
	if o.Small() {
		return s.small
	}
	return s.large
}

// acquireForLoad waits for the slot of a load's request. It ends with releaseForLoad.
func (s *slots) acquireForLoad(ctx context.Context, o *Object, p streams.Priority) (*streams.Slot, error) {
	slot, err := s.limiterFor(o).Acquire(ctx, p)
	if err != nil {
		return nil, err
	}
	err = s.loads.Acquire(ctx, 1)
	if err != nil {
		slot.Release()
		return nil, err
	}
	err = s.all.Acquire(ctx, 1)
	if err != nil {
		s.loads.Release(1)
		slot.Release()
		return nil, err
	}
	return slot, nil
}

func (s *slots) releaseForLoad(slot *streams.Slot) {
	s.all.Release(1)
	s.loads.Release(1)
	slot.Release()
}

// maxPerFile is the most requests that the user allows one file.
func (s *Store) maxPerFile() int { return cmp.Or(s.opts.DownloadsPerFile, math.MaxInt32) }

// aheadPerFile is the most requests with which one file is read ahead.
func (s *Store) aheadPerFile() int { return cmp.Or(s.opts.DownloadsPerFile, usualAheadDownloads) }
