package nodes

import (
	"sync/atomic"

	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// Fate says what has become of a file's object.
type Fate uint8

// These are the fates of a file.
const (
	Live       Fate = iota // The object exists, as far as the mount knows.
	Superseded             // Another client has replaced or removed it.
	Unlinked               // This mount has replaced or removed it.
	Abandoned              // The file had changes that could not be stored.
	Damaged                // Its readers may have had bytes that did not match its checksum.
)

// Node is a file, symlink or directory that the kernel knows. There may be millions, so it is small.
// Its shard guards its fields, except id, ino and kind, which never change. Only a holder of the whole table renames it.
type Node struct {
	name    string
	fetched index.Stamp // It is 0 if the bucket must be asked before the node is used.
	attrs   index.Attrs
	above   atomic.Pointer[Node] // This is its parent. It is read without a lock, to find the node's shard.
	dir     *directory
	// object lets the reads of a large file that nobody is changing take no lock.
	object     atomic.Pointer[content.Object]
	ino        uint64
	id         ID
	lookups    atomic.Uint32 // It may go up while the shard is locked only for reading.
	kind       index.Kind
	fate       Fate
	spared     uint8 // Pruning skips the node for this many rounds, since the kernel kept it last time.
	unrecorded bool  // It is in some shard's list of unrecorded nodes.
}

type directory struct {
	// These change only while the whole table is locked.
	volume    *volume.Volume // It is nil for the root of a dynamic mount.
	path      string
	changedAt index.Stamp // What was known of its names last went out of date then.
	movedAt   index.Stamp // This mount last renamed it, or a directory above it, then.

	time dirTime // The shard of the directory's own node guards it.

	// The shard below the directory guards the rest.
	children map[string]*Node
	absent   map[string]absence
	// seenAt is the time shown by the subdirectories for which the bucket has none. They share it, so that programs do not
	// mistake the order of their lookups for the order of their creation.
	seenAt int64
}

// ID returns the node's ID, which never changes.
func (n *Node) ID() ID { return n.id }

// IsDir reports whether the node is a directory, which never changes.
func (n *Node) IsDir() bool { return n.kind == index.Dir }

// LargeObject returns, without a lock, the object of a large file that has been read and has no writer.
func (n *Node) LargeObject() *content.Object { return n.object.Load() }

// parent returns nil for the root.
func (n *Node) parent() *Node { return n.above.Load() }

// The methods below require the node's shard, and walk requires the whole table.

func (n *Node) entry() index.Entry {
	return index.Entry{Name: n.name, Fetched: n.fetched, Stat: index.Stat{Kind: n.kind, Attrs: n.attrs}}
}

// attached reports whether the node still has its name.
func (n *Node) attached() bool { return n.parent() == nil || n.parent().dir.children[n.name] == n }

func (n *Node) volume() *volume.Volume {
	if n.dir != nil {
		return n.dir.volume
	}
	return n.parent().dir.volume
}

// path is the name of the node's object; a directory's ends in a slash.
func (n *Node) path() string {
	if n.dir != nil {
		return n.dir.path
	}
	return format.ObjectName(n.parent().dir.path, n.name)
}

// isTop reports whether the node is the root of the mount or of a bucket.
func (n *Node) isTop() bool { return n.parent() == nil || n.parent().dir.volume == nil }

// walk visits the node and all that the kernel knows under it, parents first.
func (n *Node) walk(visit func(*Node)) {
	visit(n)
	if n.dir == nil {
		return
	}
	for _, child := range n.dir.children {
		child.walk(visit)
	}
}
