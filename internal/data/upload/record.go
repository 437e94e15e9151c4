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
	if s := w.onDisk.Load().spool; s != nil {
		w.updateRecord(s)
	}
}

// updateRecord follows each change in what s holds, or in where that belongs. A write that changes neither does not come here.
func (w *Writer) updateRecord(s *spool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w.updateRecordLocked(s)
}

// The methods below require s.mu.

// updateRecordLocked writes the spool file's one record: as its label, and beside its rescued link if it has one.
func (w *Writer) updateRecordLocked(s *spool) {
	disk, to := w.onDisk.Load(), w.file.Stored()
	s.record.Offset, s.record.StartLost = disk.from, disk.startLost
	if endpointOf := w.spooler.opts.Endpoint; endpointOf != nil {
		s.record.Endpoint = endpointOf(w.bucket.Name())
	}
	if to.Name != "" {
		s.record.Bucket, s.record.Object, s.record.Replaces, s.record.AppendableSize = w.bucket.Name(), to.Name, to.VersionID, nil
	}
	if to.Name != "" && to.Appendable {
		s.record.AppendableSize = &to.Size
	}
	if s.rescued != "" {
		_ = s.spooler.rescued.dir.Describe(s.rescued, s.record)
	}
	switch {
	case s.labelState == notSpooling:
	case disk.committed || to.Name == "":
		s.removeLabel(unlabelled)
	default:
		s.writeLabel(rescue.Label{Record: s.record})
	}
}

// writeLabel does not fail the write that it follows, which needs the label only if the process dies.
func (s *spool) writeLabel(label rescue.Label) {
	s.labelState, label.Linked = labelled, s.linkedEnd.Load() > 0
	err := s.spooler.rescued.dir.SetLabel(filepath.Base(s.Name()), label)
	if err != nil {
		s.spooler.opts.Log.Warn("the file could not be rescued after a crash", "object", label.Object, "error", err)
	}
}

func (s *spool) removeLabel(next labelState) {
	if s.labelState == labelled {
		rescue.Dir(s.spooler.opts.TempDir).RemoveLabel(filepath.Base(s.Name()))
	}
	s.labelState = next
}
