package openfile

// state decides what a close, an fsync, a removal, a shutdown and a restart do with an open file.
type state uint8

const (
	// readOnly has no draft. A writer that an earlier server opened gets one at its first change.
	readOnly state = iota
	// clean has a draft, and the bucket holds all that is in it.
	clean

	// created is a new file to which nothing has been written.
	created
	// truncated has been emptied by O_TRUNC, and nothing has been written since.
	truncated
	// written has been changed by a system call, so the close that commits it is still to come.
	written
	// deferred has a change that no close need follow, such as one through a shared mapping.
	deferred
	// committing is sending its changes to the bucket.
	committing
	// failed has changes whose commit failed. The caller got that error, so the last close does not try again.
	failed

	// unlinked has neither a name nor a draft.
	unlinked
	// scratch has no name, and a draft that only its descriptors see. It is never committed.
	scratch

	// lost had changes that died with an earlier server, and is waiting to be rolled back to its object.
	lost
	// lostNew was lost and has no object. An empty draft keeps its name until it is written again or closed.
	lostNew
)

type event uint8

const (
	drafted event = iota
	wrote
	emptied
	wroteMapped
	annotated
	commitBegan
	committed      // The bucket has every change so far.
	commitReturned // The commit has ended without an error, even if it had nothing to send.
	commitFailed
	lastWriterLeft
	removed
	rolledBack
)

// transitions says what each event does. An event that a state does not list leaves it unchanged.
var transitions = map[state]map[event]state{
	readOnly:   {drafted: clean, removed: unlinked},
	clean:      {wrote: written, emptied: truncated, wroteMapped: deferred, annotated: deferred, lastWriterLeft: readOnly, removed: scratch},
	created:    {wrote: written, wroteMapped: written, commitBegan: committing, lastWriterLeft: readOnly, removed: scratch},
	truncated:  {wrote: written, wroteMapped: deferred, commitBegan: committing, committed: clean, lastWriterLeft: readOnly, removed: scratch},
	written:    {commitBegan: committing, committed: clean, lastWriterLeft: readOnly, removed: scratch},
	deferred:   {wrote: written, emptied: truncated, commitBegan: committing, committed: clean, lastWriterLeft: readOnly, removed: scratch},
	committing: {wrote: written, emptied: truncated, wroteMapped: deferred, annotated: deferred, committed: clean, commitReturned: clean, commitFailed: failed, removed: scratch},
	failed:     {wrote: written, emptied: truncated, wroteMapped: deferred, annotated: deferred, commitBegan: committing, lastWriterLeft: readOnly, removed: scratch},
	unlinked:   {drafted: scratch},
	scratch:    {},
	lost:       {rolledBack: readOnly, drafted: lostNew, removed: unlinked},
	lostNew:    {wrote: written, emptied: created, wroteMapped: written, removed: scratch},
}

func (s state) after(e event) state {
	if next, changes := transitions[s][e]; changes {
		return next
	}
	return s
}

// uncommitted reports whether the file has a name, and content that the bucket lacks.
func (s state) uncommitted() bool { return created <= s && s <= failed || s == lostNew }

// needsSync reports whether fsync must call on the draft. That of a scratch file sends nothing, but reports a failed write.
func (s state) needsSync() bool { return created <= s && s <= failed || s == scratch }

// hasNamedDraft reports whether the file has both a draft and a name.
func (s state) hasNamedDraft() bool { return s == clean || s.uncommitted() }

// blank reports whether the only change is that the file is now empty.
func (s state) blank() bool { return s == created || s == truncated }

// midWrite reports whether a process that is writing the file has yet to close it.
func (s state) midWrite() bool { return s == created || s == written }

func (s state) isUnlinked() bool { return s == unlinked || s == scratch }

func (s state) isLost() bool { return s == lost || s == lostNew }
