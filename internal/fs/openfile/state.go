package openfile

// state says what a file with descriptors is waiting for.
type state uint8

const (
	readOnly   state = iota // it has no writer
	clean                   // it has writers, and the bucket holds what they see
	created                 // it is new, and nothing has been written to it
	truncated               // an open has emptied it, and nothing has been written since
	written                 // a process has changed it by a call, so that process's close is still to come
	deferred                // it has changed, as through a mapping, in a way that no close need follow
	committing              // its changes are on their way
	refused                 // its commit has failed, the caller was told, and it has not changed since
	unlinked                // it has no name, and is never committed
	lost                    // its changes died with an earlier server; if the bucket has no object for it, it stays empty until its last close
)

type event uint8

const (
	writerOpened event = iota
	wrote
	emptied
	wroteBack // a page of a shared mapping
	annotated
	commitBegan
	committed
	commitNeedless
	commitFailed
	lastWriterLeft
	removed
	rolledBack
)

// transitions says what each event does. An event that a state lacks leaves it as it is.
var transitions = map[state]map[event]state{
	readOnly:   {writerOpened: clean, removed: unlinked},
	clean:      {wrote: written, emptied: truncated, wroteBack: deferred, annotated: deferred, commitBegan: committing, lastWriterLeft: readOnly, removed: unlinked},
	created:    {wrote: written, wroteBack: written, commitBegan: committing, lastWriterLeft: readOnly, removed: unlinked},
	truncated:  {wrote: written, wroteBack: deferred, commitBegan: committing, lastWriterLeft: readOnly, removed: unlinked},
	written:    {commitBegan: committing, committed: clean, lastWriterLeft: readOnly, removed: unlinked},
	deferred:   {wrote: written, emptied: truncated, commitBegan: committing, committed: clean, lastWriterLeft: readOnly, removed: unlinked},
	committing: {wrote: written, emptied: truncated, wroteBack: deferred, annotated: deferred, committed: clean, commitNeedless: clean, commitFailed: refused},
	refused:    {wrote: written, emptied: truncated, wroteBack: deferred, annotated: deferred, commitBegan: committing, lastWriterLeft: readOnly, removed: unlinked},
	unlinked:   {},
	lost:       {rolledBack: readOnly, wrote: written, emptied: created, wroteBack: written, removed: unlinked},
}

func (s state) after(e event) state {
	if next, changes := transitions[s][e]; changes {
		return next
	}
	return s
}

// blank reports whether the only change is that the file is now empty.
func (s state) blank() bool { return s == created || s == truncated }

// midWrite reports whether a process that is writing the file has yet to close it.
func (s state) midWrite() bool { return s == created || s == written }
