package upload

import "context"

// Rescue keeps uncommitted content on disk, and logs where.
func (w *Writer) Rescue(reason error) {
	if w.enter(context.Background()) != nil {
		return
	}
	defer w.leave()
	if name := w.file.Stored().Name; name != "" && w.Dirty() {
		w.rescue(name, reason)
	}
}

// Lose is for a change that has failed, and that nobody will repeat: the rest must not be committed without it.
func (w *Writer) Lose(reason error) {
	w.Rescue(reason)
	if w.enter(context.Background()) == nil {
		w.dirty.Store(true)
		w.end(reason)
		w.leave()
	}
}

func (w *Writer) rescue(object string, reason error) {
	log := w.spooler.opts.Log.With("bucket", w.remote.Name, "object", object, "error", reason)
	if w.spool == nil {
		log.Error("an empty file was not stored")
		return
	}
	kept, err := w.spool.rescue(object)
	missing := w.unspooled
	if w.dropped > w.base {
		missing = w.dropped
	}
	switch {
	case kept == "":
		log.Error("the file was not stored, and no copy could be kept", "cause", err)
	case missing > 0:
		log.Error("the file was not stored; its end is kept on disk, at its own offset", "kept", kept, "offset", missing)
	default:
		log.Error("the file was not stored; its content is kept on disk", "kept", kept)
	}
}
