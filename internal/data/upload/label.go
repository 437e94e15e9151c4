package upload

import (
	"path/filepath"

	"github.com/cistern-fs/cistern/internal/data/rescue"
)

// labelState says whether a spool file has a rescue.Label, by which it would be rescued after a crash.
type labelState int

const (
	notSpooling labelState = iota // the file is not, or no longer, this process's to label
	unlabelled
	labelled
)

// NameChanged follows a rename or a removal of the file. It does not wait for the writer.
func (w *Writer) NameChanged() {
	w.renamed.Store(true)
	if s := w.onDisk.Load().spool; s != nil {
		w.relabel(s)
	}
}

// relabel follows each change in what s holds, or in where that belongs. A write that changes neither does not come here.
func (w *Writer) relabel(s *spool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	disk, to := w.onDisk.Load(), w.file.Stored()
	switch {
	case s.labelState == notSpooling:
	case disk.committed || to.Name == "":
		s.removeLabel(unlabelled)
	default:
		s.label.Record = w.recordFor(to)
		s.label.Offset, s.label.StartLost = disk.from, disk.startLost
		s.writeLabel()
	}
}

// The methods below require s.mu.

// writeLabel does not fail the write that it follows, which needs the label only if the process dies.
func (s *spool) writeLabel() {
	s.labelState = labelled
	err := rescue.Dir(s.spooler.opts.TempDir).SetLabel(filepath.Base(s.Name()), s.label)
	if err != nil {
		s.spooler.opts.Log.Warn("the file could not be rescued after a crash", "object", s.label.Object, "error", err)
	}
}

func (s *spool) removeLabel(next labelState) {
	if s.labelState == labelled {
		rescue.Dir(s.spooler.opts.TempDir).RemoveLabel(filepath.Base(s.Name()))
	}
	s.labelState = next
}
