package nodes

import (
	"time"

	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const (
	// leastStep is the smallest change that still shows when a program keeps the time as a float.
	leastStep = int64(time.Millisecond)
	// keptDirTimes is how many directories keep their times after the kernel has forgotten them.
	keptDirTimes = 1 << 16
)

// dirTime is the mtime of a directory. It starts as the bucket's time, and moves when the directory's names
// change, since programs list a directory again only then.
type dirTime struct {
	shown int64
	// next is the time of another client's change, or 0. It is not shown while the directory is open, since tar fails if the time
	// changes while it reads.
	next    int64
	readers int
	notice  *notify.Ticket // It follows the notice of the last change to shown, or is nil.
	digest  uint64         // This is a hash of the names in the last listing, or 0 if they are unknown.
}

// forgottenTime is what is kept of a dirTime, for as long as the bucket's time is the same.
type forgottenTime struct {
	stored, shown int64
	digest        uint64
}

// SetDirTime sets the mtime that a directory shows. It needs no path lock.
func (t *Table) SetDirTime(n *Node, mtime int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n.dir.time.shown, n.dir.time.next = mtime, 0
	t.markUnrecorded(n)
}

// DirOpened keeps other clients' changes from moving the time of n until DirClosed.
func (t *Table) DirOpened(n *Node) {
	s := t.lock(n)
	n.dir.time.readers++
	notice := n.dir.time.notice
	n.dir.time.notice = nil
	t.unlock(s)
	if notice != nil {
		notice.Await(KernelTimeout)
	}
}

// DirClosed ends DirOpened.
func (t *Table) DirClosed(n *Node) {
	s := t.lock(n)
	defer t.unlock(s)
	n.dir.time.readers--
	t.showNextTime(n)
}

// Listed moves a directory's time if a whole listing has found other names than the last one did.
func (t *Table) Listed(v *volume.Volume, dir string, found index.Summary) {
	t.mu.Lock()
	n := t.findDir(v, dir)
	if n == nil {
		t.mu.Unlock()
		return
	}
	digest := found.Digest | 1
	if before := n.dir.time.digest; before != 0 && before != digest {
		t.namesDiffer(n, found.Newest)
	}
	n.dir.time.digest = digest
	notice := n.dir.time.notice
	t.mu.Unlock()
	if notice != nil {
		notice.Await(KernelTimeout)
	}
}

// The methods below require the shard of n, and namesDiffer requires the whole table.

// startTime chooses the time that a new directory node shows.
func (t *Table) startTime(n *Node) {
	own, above := &n.dir.time, n.parent().dir
	earlier, known := t.forgottenTimes.Peek(n.ino)
	if known {
		t.forgottenTimes.Remove(n.ino)
	}
	switch {
	case known && earlier.stored == n.attrs.Mtime:
		own.shown, own.digest = earlier.shown, earlier.digest
	case n.attrs.Mtime != 0:
		own.shown = n.attrs.Mtime
	case above.seenAt != 0:
		own.shown = above.seenAt
	default:
		above.seenAt = t.now()
		own.shown = above.seenAt
	}
}

func (t *Table) rememberTime(n *Node) {
	own := &n.dir.time
	t.forgottenTimes.Add(n.ino, forgottenTime{stored: n.attrs.Mtime, shown: max(own.shown, own.next), digest: own.digest})
}

// followStoredTime shows a change in the time that the bucket has for n, which is 0 if it has none. It precedes the update of n.
func (t *Table) followStoredTime(n *Node, stored int64) {
	before := n.attrs.Mtime
	if stored == 0 || stored == before || before == 0 && stored < n.dir.time.shown {
		return
	}
	n.dir.time.next = stored
	t.showNextTime(n)
}

// touch moves the time of a directory whose names this mount has changed.
func (t *Table) touch(n *Node) {
	own := &n.dir.time
	own.shown, own.next, own.digest = t.now(), 0, 0
	t.markUnrecorded(n)
}

// namesDiffer moves the time of a directory whose names another client has changed. The best guess at when that happened is the
// time of its newest file. The present time would make an old checkpoint look like the latest.
func (t *Table) namesDiffer(n *Node, newest int64) {
	own := &n.dir.time
	own.next = max(max(own.shown, own.next)+leastStep, min(newest, t.now()))
	own.digest, n.dir.seenAt = 0, 0
	t.showNextTime(n)
}

func (t *Table) showNextTime(n *Node) {
	own := &n.dir.time
	if own.next == 0 {
		return
	}
	t.markUnrecorded(n)
	if own.readers > 0 {
		return
	}
	own.shown, own.next = own.next, 0
	own.notice = t.kernel.Post(n.notice(notify.Attributes))
}
