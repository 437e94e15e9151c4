package upload

import "fmt"

// state says where a writer's content is.
type state int32

const (
	clean      state = iota // in the stored object
	dirty                   // its changes are in the spool
	streamOnly              // some changes are only in the upload under way
	failed                  // some changes are lost, so none may be committed
	closed
)

type event int

const (
	changed event = iota
	spoolFreed
	restarted // from an empty file, so that nothing depends on the stream
	committed
	lost
	ended
)

// transitions lacks what cannot happen. Calls on a writer that has failed or is closed have no effect.
var transitions = map[state]map[event]state{
	clean:      {changed: dirty, restarted: clean, lost: failed, ended: closed},
	dirty:      {changed: dirty, restarted: dirty, spoolFreed: streamOnly, committed: clean, lost: failed, ended: closed},
	streamOnly: {changed: streamOnly, restarted: dirty, spoolFreed: streamOnly, committed: clean, lost: failed, ended: closed},
}

func (w *Writer) currentState() state { return state(w.state.Load()) }

// apply requires the writer's lock.
func (w *Writer) apply(e event) {
	next, possible := transitions[w.currentState()][e]
	if !possible {
		panic(fmt.Sprintf("upload: event %d in state %d", e, w.currentState()))
	}
	if w.currentState() == streamOnly && next != streamOnly {
		w.spooler.firstNames.Delete(w)
	}
	w.state.Store(int32(next))
}

// Dirty reports, without waiting, whether the file has changes that the bucket lacks.
func (w *Writer) Dirty() bool {
	s := w.currentState()
	return s != clean && s != closed
}

// Movable reports, without waiting, whether the file can still be committed under another name.
func (w *Writer) Movable() bool { return w.spoolHasAll() || !w.nameFixed.Load() }

// spoolHasAll reports whether the changes could be sent afresh.
func (w *Writer) spoolHasAll() bool { return w.currentState() != streamOnly }

// KeepMovable reports whether the file is movable, and if so keeps it so until release is called.
func (w *Writer) KeepMovable() (release func(), movable bool) {
	w.moving.RLock()
	if !w.Movable() {
		w.moving.RUnlock()
		return nil, false
	}
	return w.moving.RUnlock, true
}
