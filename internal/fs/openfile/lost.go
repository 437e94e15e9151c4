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

// When a file's changes die with the mount's server, the descriptors that it had then fail from there on. The file
// itself goes back to what the bucket holds, under the same node, since the kernel keeps its locks by the node.

// rollBackPause is between two attempts to ask the bucket, and bounds the wait for the kernel to drop a file's pages.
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

// CheckWriter gives ErrLost for a descriptor that may have made such changes.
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
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.handles[h].loss
}

// hasLostWriter leaves appenders out, since a log is whole without its end, and must go on being rotated.
func (t *Table) hasLostWriter(n *nodes.Node) bool {
	if t.lostHandles.Load() == 0 {
		return false
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	for _, open := range t.handles {
		if open.file.node == n && open.loss == lostWriter {
			return true
		}
	}
	return false
}

// RollBackLost follows Restore, and the resuming of the earlier server's renames. It comes before the first operation.
func (t *Table) RollBackLost() {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for n, f := range t.files {
		switch {
		case f.state != lost:
		case !t.Nodes.View(n).Attached:
			t.Nodes.Disown(n, nodes.Abandoned)
		default:
			earlier := t.Nodes.MovesOf(n)
			endMove := t.Nodes.BeginMove(n) // opens wait for its end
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

// statAtRest gives errMoved if this mount has meanwhile renamed n, or a directory above it.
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

// rollBackTo takes nil for no object.
func (t *Table) rollBackTo(f *file, live *bucket.Object) {
	stored := index.Stat{Kind: index.File}
	if live != nil {
		stored = t.Index.StatOf(live)
	}
	t.mu.Lock()
	v := t.Nodes.View(f.node)
	if t.files[f.node] != f || f.state != lost || stored.Kind != index.File {
		t.mu.Unlock()
		t.Nodes.Disown(f.node, nodes.Abandoned)
		return
	}
	if live == nil { // the draft holds the name
		t.setDraft(f, t.Spooler.Create(v.Volume.Bucket, storedFile{t, f.node}, nil, false))
	} else {
		t.apply(f, rolledBack)
	}
	shown := t.Nodes.RollBack(f.node, stored.Attrs)
	t.mu.Unlock()
	notify.Await(shown, rollBackPause)
}

// The methods below require Table.mu.

// failLostHandles makes the descriptors of every lost file fail from now on.
func (t *Table) failLostHandles() {
	for h, open := range t.handles {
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

// noteLoss makes a descriptor count as no writer, so that it puts off no later commit.
func (t *Table) noteLoss(h Handle, l loss) {
	open := t.handles[h]
	open.file.count(open.Access, -1)
	open.Access, open.loss = Access{}, l
	open.file.count(open.Access, 1)
	t.handles[h] = open
	if open.route == undecided {
		t.takeRoute(h, pageCache)
	}
	t.lostHandles.Add(1)
}
