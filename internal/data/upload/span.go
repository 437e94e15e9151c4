package upload

import "slices"

// span is the bytes of a file from off and before end.
type span struct{ off, end int64 }

func (s span) length() int64 { return s.end - s.off }

func (s span) overlaps(other span) bool { return s.off < other.end && other.off < s.end }

// spans is a set of bytes. Its members are in order, and do not touch.
type spans []span

// firstEndingAfter returns the place of the first member that ends after off.
func (s spans) firstEndingAfter(off int64) int {
	place, _ := slices.BinarySearchFunc(s, off, func(member span, off int64) int {
		if member.end <= off {
			return -1
		}
		return 1
	})
	return place
}

func (s spans) overlaps(sp span) bool {
	place := s.firstEndingAfter(sp.off)
	return place < len(s) && s[place].overlaps(sp)
}

// end returns where the last member ends, or 0.
func (s spans) end() int64 {
	if len(s) == 0 {
		return 0
	}
	return s[len(s)-1].end
}

func (s *spans) add(sp span) {
	first := s.firstEndingAfter(sp.off - 1)
	last := first
	for ; last < len(*s) && (*s)[last].off <= sp.end; last++ {
		sp = span{min(sp.off, (*s)[last].off), max(sp.end, (*s)[last].end)}
	}
	*s = slices.Replace(*s, first, last, sp)
}
