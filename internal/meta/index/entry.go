package index

import (
	"math"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// Kind is what a name stands for.
type Kind uint8

// The kinds fit in the two lowest bits of a record.
const (
	Absent Kind = iota
	File
	Symlink
	Dir
)

// Stamp orders what the mount has learnt and done. It counts nanoseconds, but no two are equal.
// A request is stamped before it is sent and a change after it is made. Zero is older than all.
type Stamp int64

// Stat is what a name stands for, and what is kept of its object.
type Stat struct {
	Kind Kind
	// Unmeasured marks an appendable object that has only been listed, so its size may be out of date.
	Unmeasured bool
	Attrs
}

// Attrs is what is kept of an object. For a directory that is its placeholder, if it has one.
type Attrs struct {
	bucket.Version
	Mtime int64  // It counts nanoseconds since 1970, and is 0 for a directory of which the bucket has no time.
	Extra *Extra // It is nil for nearly every object.
}

// Extra holds the attributes that few objects have. It is immutable.
type Extra struct {
	Target string // This is a symlink's target, or "" if only the object's body has it.
	Owner  format.Owner
	Xattrs map[string]string
}

// Entry is one name in a directory, as of Fetched.
type Entry struct {
	Name    string
	Fetched Stamp
	Stat
}

// StatOf returns the parts of an object's description that the mount's options use.
func (c *Cache) StatOf(o *bucket.Object) Stat {
	s := Stat{Kind: File, Attrs: Attrs{Version: o.Version, Mtime: format.Mtime(o)}}
	if len(o.Metadata) == 0 {
		return s
	}
	s.Extra = c.ExtraOf(o.Metadata)
	target, isLink := format.Symlink(o)
	if !isLink {
		return s
	}
	if s.Extra == nil {
		s.Extra = &Extra{Owner: format.NoOwner}
	}
	s.Kind, s.Extra.Target = Symlink, target
	return s
}

// listedStat is StatOf for an object in a listing.
func (c *Cache) listedStat(o *bucket.Object) Stat {
	s := c.StatOf(o)
	s.Unmeasured = o.Appendable
	return s
}

// ExtraOf returns the owner and extended attributes in metadata, or nil if the mount uses none of it.
func (c *Cache) ExtraOf(metadata map[string]string) *Extra {
	owner, xattrs := format.NoOwner, map[string]string(nil)
	if c.opts.Owners {
		owner = format.ParseOwner(metadata)
	}
	if c.opts.Xattrs {
		xattrs = format.Xattrs(metadata)
	}
	if owner == format.NoOwner && xattrs == nil {
		return nil
	}
	return &Extra{Owner: owner, Xattrs: xattrs}
}

// DirStat is the Stat of a directory. Its placeholder may be nil.
func (c *Cache) DirStat(placeholder *bucket.Object) Stat {
	if placeholder == nil {
		return Stat{Kind: Dir}
	}
	return Stat{Kind: Dir, Attrs: Attrs{Version: placeholder.Version, Mtime: format.Mtime(placeholder), Extra: c.ExtraOf(placeholder.Metadata)}}
}

// folderStat is the Stat of a hierarchical bucket's directory. The time of its creation is zero if unknown.
func folderStat(created time.Time) Stat {
	if created.IsZero() {
		return Stat{Kind: Dir}
	}
	return Stat{Kind: Dir, Attrs: Attrs{Mtime: format.Nanos(created)}}
}

func (x *Extra) bytes() int64 {
	if x == nil {
		return 0
	}
	n := 48 + len(x.Target)
	for key, value := range x.Xattrs {
		n += 64 + len(key) + len(value)
	}
	return int64(n)
}

// Stamp returns a stamp later than every earlier one.
func (c *Cache) Stamp() Stamp {
	now := int64(c.now())
	for {
		last := c.lastStamp.Load()
		next := max(now, last+1)
		swapped := c.lastStamp.CompareAndSwap(last, next)
		if swapped {
			return Stamp(next)
		}
	}
}

func (c *Cache) now() Stamp { return Stamp(c.opts.Now().Sub(c.born)) + 1 }

// LimitTTL shortens every lifetime, also of what is cached already, until it is called again.
func (c *Cache) LimitTTL(most time.Duration) { c.maxTTL.Store(int64(most)) }

// Left returns how much of ttl is left to something fetched at a stamp. math.MaxInt64 never runs out.
func (c *Cache) Left(fetched Stamp, ttl time.Duration) time.Duration {
	ttl = min(ttl, time.Duration(c.maxTTL.Load()))
	switch {
	case fetched == 0:
		return 0
	case ttl == math.MaxInt64:
		return ttl
	}
	return max(ttl-time.Duration(max(c.now()-fetched, 0)), 0)
}

// Fresh returns for how much longer e may be used without asking the bucket.
func (c *Cache) Fresh(e *Entry) time.Duration {
	switch {
	case e.Kind == Absent:
		return c.Left(e.Fetched, c.opts.NegativeTTL)
	case e.Unmeasured, e.Kind == Symlink && c.opts.CheckSymlinks:
		return 0
	}
	return c.Left(e.Fetched, c.opts.TTL)
}
