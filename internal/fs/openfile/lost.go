package openfile

import (
	"cmp"
	"errors"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// When a file's changes die with the mount's server, the descriptors that were open then fail from that point on. The file itself
// goes back to what the bucket holds, under the same node, since the kernel keeps file locks by node.

// rollBackPause is the time between two attempts to ask the bucket. It also bounds the wait for the kernel to drop pages.
const rollBackPause = time.Second

// ErrLost is for the writer of a file whose changes died with the mount's server.
var ErrLost = errors.New("the mount's server has died, and with it the changes to this file since its last close or fsync")

var errMoved = errors.New("the file has been moved")

// loss says what a descriptor was for when its file's changes were lost.
type loss uint8

const (
	noLoss loss = iota
	lostReader
	lostAppender
	lostWriter
)

// CheckReader gives an error for a descriptor that may have seen changes which are now lost.
func (t *Table) CheckReader(h Handle) error {
	if t.lossOf(h) != noLoss {
		return nodes.ErrStale
	}
	return nil
}

// CheckWriter returns ErrLost for a descriptor that may have made changes which are now lost.
func (t *Table) CheckWriter(h Handle) error {
	if l := t.lossOf(h); l == lostAppender || l == lostWriter {
		return ErrLost
	}
	return nil
}

func (t *Table) lossOf(h Handle) loss {
	if t.lostHandles.Load() == 0 {
		return noLoss
	}
	open, _ := t.handles.Get(h)
	return open.loss
}

// hasLostWriter reports whether a descriptor of n has lost its writes. It ignores appenders, since a log is usable without its
// last lines, and its rotation must go on working.
func (t *Table) hasLostWriter(n *nodes.Node) bool {
	if t.lostHandles.Load() == 0 {
		return false
	}
	for _, open := range t.handles.Clone() {
		if open.file.node == n && open.loss == lostWriter {
			return true
		}
	}
	return false
}

// RollBackLost starts to roll the lost files back. It is called after the earlier server's renames have been resumed, and before
// the first operation.
func (t *Table) RollBackLost() {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for f := range t.allFiles {
		n := f.node
		switch {
		case f.state != lost:
		case !t.Nodes.View(n).Attached:
			t.Nodes.Disown(n, nodes.Abandoned)
		default:
			earlier := t.Nodes.MovesOf(n)
			endMove := t.Nodes.BeginMove(n) // Opens wait until this move ends.
			go func() {
				defer endMove()
				for _, ended := range earlier {
					<-ended
				}
				t.rollBack(f)
			}()
		}
	}
}

// rollBack asks the bucket, since the dead server's last commit may have landed.
func (t *Table) rollBack(f *file) {
	for t.ctx.Err() == nil {
		live, err := t.statAtRest(f.node)
		switch {
		case errors.Is(err, bucket.ErrUnavailable), errors.Is(err, errMoved):
			_ = gax.Sleep(t.ctx, rollBackPause)
		case bucket.Unless(err, bucket.ErrNotFound) == nil:
			t.rollBackTo(f, live)
			return
		default:
			t.Nodes.Disown(f.node, nodes.Abandoned)
			return
		}
	}
}

// statAtRest asks for the object of n. It returns errMoved if this mount has meanwhile renamed n, or a directory above it.
func (t *Table) statAtRest(n *nodes.Node) (*bucket.Object, error) {
	view := func() (nodes.View, error) {
		_, err := t.Nodes.ViewAtRest(t.ctx, t.Nodes.View(n).Parent)
		return t.Nodes.View(n), err
	}
	before, err := view()
	if err != nil {
		return nil, err
	}
	live, statErr := before.Volume.Content.Stat(t.ctx, before.Path)
	after, err := view()
	if err == nil && !after.Unmoved(&before) {
		err = errMoved
	}
	return live, cmp.Or(err, statErr)
}

// rollBackTo gives a lost file the object live, which is nil if the bucket has none.
func (t *Table) rollBackTo(f *file, live *bucket.Object) {
	stored := index.Stat{Kind: index.File}
	if live != nil {
		stored = t.Index.StatOf(live)
	}
	locked := t.lock(f.node)
	v := t.Nodes.View(f.node)
	if t.fileOf(f.node) != f || f.state != lost || stored.Kind != index.File {
		t.unlock(locked)
		t.Nodes.Disown(f.node, nodes.Abandoned)
		return
	}
	if live == nil { // An empty draft keeps the name in its directory.
		t.setDraft(f, t.Spooler.Create(v.Volume.Bucket, storedFile{t, f.node}, nil, false))
	} else {
		t.apply(f, rolledBack)
	}
	shown := t.Nodes.RollBack(f.node, stored.Attrs)
	t.unlock(locked)
	notify.Await(shown, rollBackPause)
}

// The methods below require every shard.

// failLostHandles makes the descriptors of every lost file fail from now on.
func (t *Table) failLostHandles() {
	for h, open := range t.handles.Clone() {
		switch {
		case open.file.state != lost || open.loss != noLoss:
		case open.Append:
			t.noteLoss(h, lostAppender)
		case open.Write:
			t.noteLoss(h, lostWriter)
		default:
			t.noteLoss(h, lostReader)
		}
	}
}

// noteLoss marks a descriptor as lost. It no longer counts as a writer, so that it delays no later commit.
func (t *Table) noteLoss(h Handle, l loss) {
	open, _ := t.handles.Get(h)
	open.file.count(open.Access, -1)
	open.Access, open.loss = Access{}, l
	open.file.count(open.Access, 1)
	t.handles.Set(h, open)
	if open.route == undecided {
		t.takeRoute(h, pageCache)
	}
	t.lostHandles.Add(1)
}
