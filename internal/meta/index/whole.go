package index

import (
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// With Options.SoleWriter, a directory that this mount has made or listed is known whole for a TTL, and a name that it
// lacks is absent without a request.

// MadeDir records that this mount has made a directory, which is empty.
func (t *Tree) MadeDir(dir string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.trim()
	t.forgetDir(dir)
	if t.opts.SoleWriter {
		d, now := t.dir(dir), t.Stamp()
		d.whole, d.listed, d.seenWhole = now, now, true
	}
}

// KnownEmpty reports whether a directory is known to hold nothing, not even an object that it cannot show.
func (t *Tree) KnownEmpty(dir string) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	d := t.dirs[dir]
	if !t.knowsWhole(d) || d.hasHidden {
		return false
	}
	for range d.from("") {
		return false
	}
	return true
}

func (t *Tree) knownAbsent(dir, name string) bool {
	if !t.opts.SoleWriter || strings.HasSuffix(name, format.ShadowSuffix) {
		return false
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	e, _ := t.peek(dir, name)
	return e.Kind == Absent && t.knowsWhole(t.dirs[dir])
}

// knowsWhole requires Cache.mu. d may be nil.
func (t *Tree) knowsWhole(d *dir) bool {
	return t.opts.SoleWriter && d != nil && t.Left(d.whole, t.opts.TTL) > 0
}
