package openfile

import "testing"

func TestLivesOfAFile(t *testing.T) {
	for name, c := range map[string]struct {
		from   state
		events []event
		want   state
	}{
		"a commit ends its changes":                     {readOnly, []event{writerOpened, wrote, commitBegan, committed, commitNeedless}, clean},
		"the last writer leaves it to its readers":      {created, []event{commitBegan, committed, lastWriterLeft}, readOnly},
		"a second writer keeps the first one's changes": {written, []event{writerOpened}, written},
		"a write during a commit waits for the next":    {written, []event{commitBegan, wrote, commitNeedless}, written},
		"a write after a commit's result does too":      {written, []event{commitBegan, committed, wrote, commitNeedless}, written},
		"a failed commit is not repeated by itself":     {written, []event{commitBegan, commitFailed}, refused},
		"a change after a failure is committed again":   {refused, []event{wroteBack}, deferred},
		"touch leaves a new file new":                   {created, []event{annotated}, created},
		"O_TRUNC alone is not a write":                  {clean, []event{emptied, annotated}, truncated},
		"a mapping needs no close":                      {clean, []event{wroteBack}, deferred},
		"a mapping does not finish a half-written file": {written, []event{wroteBack, annotated}, written},
	} {
		got := c.from
		for _, e := range c.events {
			got = got.after(e)
		}
		if got != c.want {
			t.Errorf("%s: the state is %d, want %d", name, got, c.want)
		}
	}
}

func TestUnlinkedIsFinal(t *testing.T) {
	for e := writerOpened; e <= rolledBack; e++ {
		if unlinked.after(e) != unlinked {
			t.Errorf("event %d turns it into %d", e, unlinked.after(e))
		}
	}
}

// A commit holds the file's claim, so neither a removal nor a writer's release can come during one.
func TestEveryStateAtRestCanBeRemovedAndLeft(t *testing.T) {
	for s := readOnly; s < unlinked; s++ {
		if s != committing && (s.after(removed) != unlinked || s.after(lastWriterLeft) != readOnly) {
			t.Errorf("state %d becomes %d when removed, and %d when left", s, s.after(removed), s.after(lastWriterLeft))
		}
	}
}

// The next server takes a clean file to have no changes, and so would not report their loss.
func TestNoChangeLeavesAFileClean(t *testing.T) {
	for s := clean; s < unlinked; s++ {
		for _, e := range []event{wrote, emptied, wroteBack, annotated} {
			if next := s.after(e); next == clean || next == readOnly || next == committing {
				t.Errorf("event %d turns state %d into %d", e, s, next)
			}
		}
	}
}

// The journal holds these numbers, and another version of the program may read them.
func TestStatesKeepTheirNumbers(t *testing.T) {
	for number, s := range []state{readOnly, clean, created, truncated, written, deferred, committing, refused, unlinked, lost} {
		if int(s) != number {
			t.Errorf("state %d used to be %d", s, number)
		}
	}
}
