package upload

import (
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// plan chooses the next part of a stream. The stream's lock guards it.
type plan interface {
	noteFilled(written span)
	// take returns a part that is due at that pace, if there is one.
	take(p pace) (part bucket.Part, due bool)
	// putBack is for a part that could not be sent.
	putBack(part bucket.Part)
	// hasFilled and hasDue report whether take would return a part at the paces urgent and finishing.
	hasFilled() bool
	hasDue() bool
	// addMissing is for the commit of a file of that size. has is true of the parts that need not be sent.
	addMissing(size int64, has func(span) bool)
}

// anyOrder sends each part as it fills. One that changes after that is sent again by the commit.
type anyOrder struct {
	sums   *sums
	queue  []bucket.Part
	queued map[int]bool // the indexes of the parts that have ever been in the queue
}

func newAnyOrder(s *sums, size int64) *anyOrder {
	p := &anyOrder{sums: s, queued: map[int]bool{}}
	p.noteFilled(span{s.start, size})
	return p
}

func (p *anyOrder) noteFilled(written span) {
	for part := range bucket.Parts(p.sums.start, written.off, written.end) {
		if !p.queued[part.Index] && p.sums.filled(spanOf(part)) {
			p.queued[part.Index] = true
			p.queue = append(p.queue, part)
		}
	}
}

func (p *anyOrder) take(at pace) (bucket.Part, bool) {
	place := slices.IndexFunc(p.queue, func(part bucket.Part) bool { return at != following || p.sums.settled(spanOf(part)) })
	if place < 0 {
		return bucket.Part{}, false
	}
	part := p.queue[place]
	p.queue = slices.Delete(p.queue, place, place+1)
	return part, true
}

func (p *anyOrder) putBack(part bucket.Part) { p.queue = slices.Insert(p.queue, 0, part) }

func (p *anyOrder) hasFilled() bool { return len(p.queue) > 0 }
func (p *anyOrder) hasDue() bool    { return len(p.queue) > 0 }

func (p *anyOrder) addMissing(size int64, has func(span) bool) {
	p.queue = nil
	for part := range bucket.Parts(p.sums.start, p.sums.start, size) {
		part.Length = min(part.Length, size-part.Offset)
		if !has(spanOf(part)) {
			p.queue = append(p.queue, part)
		}
	}
}

// inOrder sends each byte once, in as few requests as it can. What is left at the commit goes with that.
type inOrder struct {
	sums     *sums
	next     int64
	furthest int64 // the end of what the service may have seen
}

func (*inOrder) noteFilled(span) {}

func (p *inOrder) take(at pace) (bucket.Part, bool) {
	end := p.next
	for ; end-p.next < bucket.MaxSend; end += blockSize {
		if block := (span{end, end + blockSize}); !p.sums.filled(block) || at == following && !p.sums.settled(block) {
			break
		}
	}
	part := bucket.Part{Offset: p.next, Length: end - p.next}
	if at == finishing || part.Length == 0 || at == following && part.Length < bucket.PartSize {
		return bucket.Part{}, false
	}
	p.next, p.furthest = end, max(p.furthest, end)
	return part, true
}

func (p *inOrder) putBack(part bucket.Part) { p.next = part.Offset }

func (p *inOrder) hasFilled() bool { return p.sums.filled(span{p.next, p.next + blockSize}) }
func (*inOrder) hasDue() bool      { return false }

func (*inOrder) addMissing(int64, func(span) bool) {}
