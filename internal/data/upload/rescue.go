package upload

import (
	"context"
	"log/slog"

	"github.com/cistern-fs/cistern/internal/data/rescue"
)

// Rescue keeps uncommitted content on disk, and logs where. It waits for no request, and a later
// commit that succeeds removes what it kept.
func (w *Writer) Rescue(reason error) {
	w.keep(slog.LevelError, "the file was not stored", reason)
}

// Preserve is Rescue for a mount that is stopping, and may be killed before its commits end.
func (w *Writer) Preserve(reason error) {
	w.keep(slog.LevelWarn, "the file is not stored yet", reason)
}

func (w *Writer) keep(level slog.Level, headline string, reason error) {
	disk, to, state := w.onDisk.Load(), w.file.Stored(), w.currentState()
	if to.Name == "" || state != dirty && state != streamOnly {
		return
	}
	log := w.spooler.opts.Log.With("bucket", w.bucket.Name(), "object", to.Name, "error", reason)
	if disk.spool == nil {
		log.Log(context.Background(), level, headline+"; it is empty")
		return
	}
	path, offset, err := w.keepSpool(disk.spool, to.Name, reason)
	switch {
	case err != nil:
		log.Error(headline+", and no copy could be kept", "cause", err)
	case path == "":
	case offset > 0:
		log.Log(context.Background(), level, headline+"; its end is kept on disk, at its own offset", "kept", path, "offset", offset)
	default:
		log.Log(context.Background(), level, headline+"; its content is kept on disk", "kept", path)
	}
}

// Lose is for a change that has failed, and that nobody will repeat: the rest must not be committed without it.
func (w *Writer) Lose(reason error) {
	err := w.enter(context.Background())
	if err != nil {
		return
	}
	defer w.leave()
	w.Rescue(reason)
	w.end(lost, reason)
}

// keepSpool links s among the rescued files, unless a commit has just made that needless.
func (w *Writer) keepSpool(s *spool, object string, reason error) (path string, offset int64, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	disk := w.onDisk.Load() // under the lock, so that updateRecord follows any later change
	if !w.Dirty() || disk.spool != s {
		return "", 0, nil
	}
	dir := rescue.Dir(s.spooler.opts.TempDir)
	if s.rescued == "" {
		s.rescued, err = dir.Link(s.Name(), object)
	}
	if err != nil {
		return "", 0, err
	}
	// The content has its name by now, and is worth reporting whatever else fails. The record comes
	// before the sync, which may take longer than a process that is being stopped has left.
	s.record.Time, s.record.Reason = w.spooler.opts.Now().UTC(), reason.Error()
	w.updateRecordLocked(s)
	_ = s.Sync()
	return dir.Path(s.rescued), disk.from, nil
}

// dropRescued removes the rescued copy of content that has reached the bucket after all.
func (s *spool) dropRescued() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.rescued != "" {
		_ = rescue.Dir(s.spooler.opts.TempDir).Remove(s.rescued)
		s.rescued = ""
	}
}
