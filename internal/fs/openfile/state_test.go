package openfile

import "testing"

func TestLivesOfAFile(t *testing.T) {
	for name, c := range map[string]struct {
		from   state
		events []event
		want   state
	}{
		"a commit ends its changes":                     {readOnly, []event{drafted, wrote, commitBegan, committed, commitReturned}, clean},
		"the last writer leaves it to its readers":      {created, []event{commitBegan, committed, lastWriterLeft}, readOnly},
		"a second writer keeps the first one's changes": {written, []event{drafted}, written},
		"a write during a commit waits for the next":    {written, []event{commitBegan, wrote, commitReturned}, written},
		"a write after a commit's result does too":      {written, []event{commitBegan, committed, wrote, commitReturned}, written},
		"a failed commit is not repeated by itself":     {written, []event{commitBegan, commitFailed}, failed},
		"a change after a failure is committed again":   {failed, []event{wroteMapped}, deferred},
		"touch leaves a new file new":                   {created, []event{annotated}, created},
		"O_TRUNC alone is not a write":                  {clean, []event{emptied, annotated}, truncated},
		"a commit includes an O_TRUNC that came first":  {written, []event{commitBegan, emptied, committed, commitReturned}, clean},
		"a lost file without an object starts again":    {lost, []event{drafted, wrote}, written},
		"a mapping needs no close":                      {clean, []event{wroteMapped}, deferred},
		"a mapping does not finish a half-written file": {written, []event{wroteMapped, annotated}, written},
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

func TestUnlinkedFileIsNeverCommitted(t *testing.T) {
	for _, s := range []state{unlinked, scratch} {
		for e := drafted; e <= rolledBack; e++ {
			if next := s.after(e); !next.isUnlinked() || next.uncommitted() {
				t.Errorf("event %d turns state %d into %d", e, s, next)
			}
		}
	}
}

func hasDraft(s state) bool { return s.hasNamedDraft() || s == scratch }

// The table uses a file's draft whenever its state says that it has one.
func TestOnlyTwoEventsChangeWhetherAFileHasADraft(t *testing.T) {
	for s := readOnly; s <= lostNew; s++ {
		for e := drafted; e <= rolledBack; e++ {
			next := s.after(e)
			if e == drafted && !hasDraft(next) || e != drafted && e != lastWriterLeft && hasDraft(next) != hasDraft(s) {
				t.Errorf("event %d turns state %d into %d", e, s, next)
			}
		}
	}
}

// A commit holds the file's path lock, so a writer's release cannot come during one.
func TestEveryStateCanBeRemovedAndLeft(t *testing.T) {
	for s := readOnly; s <= lostNew; s++ {
		if !s.after(removed).isUnlinked() || s < unlinked && s != committing && s.after(lastWriterLeft) != readOnly {
			t.Errorf("state %d becomes %d when removed, and %d when left", s, s.after(removed), s.after(lastWriterLeft))
		}
	}
}

// The next server takes a clean file to have no changes, and so would not report their loss.
func TestNoChangeLeavesAFileClean(t *testing.T) {
	for s := clean; s < unlinked; s++ {
		for _, e := range []event{wrote, emptied, wroteMapped, annotated} {
			if next := s.after(e); next == clean || next == readOnly || next == committing {
				t.Errorf("event %d turns state %d into %d", e, s, next)
			}
		}
	}
}

// The journal holds these numbers, and another version of the program may read them.
func TestStatesKeepTheirNumbers(t *testing.T) {
	for number, s := range []state{readOnly, clean, created, truncated, written, deferred, committing, failed, unlinked, scratch, lost, lostNew} {
		if int(s) != number {
			t.Errorf("state %d used to be %d", s, number)
		}
	}
}
