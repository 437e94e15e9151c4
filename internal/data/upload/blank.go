package upload

import (
	"maps"
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Blank returns, without waiting, a Handover of a file that is empty and has yet to be committed so, or else nil.
// It needs no spool file, so it holds even if this process is killed.
func (w *Writer) Blank() *Handover { return w.blank.Load() }

// MayHaveBeenCommitted follows TakeOver of a Blank, whose server may have died in the middle of its commit. The
// next commit then knows that one's object for its own. It comes before any other use of the writer.
func (w *Writer) MayHaveBeenCommitted() {
	if w.unconfirmed == nil && w.Size() == 0 {
		w.unconfirmed = new(bucket.WriteOf(w.target(w.file.Stored()), bucket.Content{}))
	}
}

// publishBlank requires the writer's lock.
func (w *Writer) publishBlank() {
	if w.currentState() != dirty || w.Size() > 0 {
		w.blank.Store(nil)
		return
	}
	h := w.describe()
	h.Edits.Set, h.Edits.Remove = maps.Clone(h.Edits.Set), slices.Clone(h.Edits.Remove)
	w.blank.Store(&h)
}
