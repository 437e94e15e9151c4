package bucket

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
)

// VersionID tells the versions of one name apart. It is opaque: only equality means anything, and 0 is no object.
// A store whose own token is longer gives a hash of it.
type VersionID int64

// Provisional reports whether the version is only in this mount's write-back queue. No store gives a negative ID.
func (id VersionID) Provisional() bool { return id < 0 }

// AttrsID tells edits of one version's Attrs apart, in the same way. 0 is unknown.
type AttrsID int64

// ChecksumKind says what a Version's Checksum is.
type ChecksumKind uint8

// The kinds.
const (
	// NoChecksum is for content of which the store has none.
	NoChecksum ChecksumKind = iota
	// CRC32C can be compared with the bytes.
	CRC32C
	// OtherChecksum is 32 bits of a checksum of the store's own kind. It can only be compared with another such.
	OtherChecksum
	// Withheld is for a listing that leaves out a checksum which Stat may have.
	Withheld
)

// Version names the content of an object at one time.
type Version struct {
	VersionID    VersionID
	Size         int64
	Checksum     uint32
	ChecksumKind ChecksumKind
	// Appendable marks an object that may still grow under its VersionID. Its first Size bytes never change, and it has no checksum.
	Appendable bool
}

// Content is the size and checksum that a written object must have.
type Content struct {
	Size   int64
	CRC32C uint32
}

// HasCRC32C reports whether downloads of v can be verified.
func (v Version) HasCRC32C() bool { return v.ChecksumKind == CRC32C }

func (v Version) hasChecksum() bool {
	return v.ChecksumKind == CRC32C || v.ChecksumKind == OtherChecksum
}

// Covers reports whether v is the version that was seen, and has every byte that it had then.
func (v Version) Covers(seen Version) bool {
	return v.VersionID == seen.VersionID && v.Size >= seen.Size
}

// Content is the size and checksum of a version that has a CRC32C.
func (v Version) Content() Content { return Content{Size: v.Size, CRC32C: v.Checksum} }

// Holds reports whether v is known to have the content c.
func (v Version) Holds(c Content) bool { return v.HasCRC32C() && v.Content() == c }

// MayMatch reports whether nothing shows that two versions differ in their content.
func (v Version) MayMatch(other Version) bool {
	comparable := v.hasChecksum() && v.ChecksumKind == other.ChecksumKind
	return v.Size == other.Size && (!comparable || v.Checksum == other.Checksum)
}

// Merge returns v, with what an earlier description of the same version adds: a checksum that a
// listing left out, or a size that the service's figure lags behind.
func (v Version) Merge(earlier Version) Version {
	if earlier.Covers(v) && (earlier.Size > v.Size && v.Appendable || earlier.Size == v.Size && earlier.hasChecksum() && !v.hasChecksum()) {
		return earlier
	}
	return v
}

// Becomes returns what v is after a move or an edit that had this result. Only a Stat tells of growth.
func (v Version) Becomes(result Version) Version {
	v.VersionID = result.VersionID
	if v.Appendable && v.Size != result.Size {
		return v
	}
	return result.Merge(v)
}

// Write is a change whose reply may be lost.
type Write struct {
	Target
	Result Version // without a VersionID, which the store chooses
}

// WriteOf describes the writing of c to t.
func WriteOf(t Target, c Content) Write {
	return Write{Target: t, Result: Version{Size: c.Size, Checksum: c.CRC32C, ChecksumKind: CRC32C}}
}

// Landed reports whether live, which may be nil, is the object that w made. Equal bytes alone do not
// show that, so each writer puts the time in its metadata, to the nanosecond.
func (w Write) Landed(live *Object) bool {
	if live == nil || live.VersionID == w.IfVersion || !live.MayMatch(w.Result) {
		return false
	}
	for key, want := range w.Metadata {
		got, present := live.Metadata[key]
		if !present || got != want {
			return false
		}
	}
	return true
}

// Lineage returns that of the object which m makes, in a store that keeps one.
func (m Move) Lineage() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %d", m.Name, m.VersionID))
	return hex.EncodeToString(sum[:8])
}

// MayHaveMade reports whether nothing tells live, which may be nil, from the result of m.
func (m Move) MayHaveMade(live *Object) bool {
	if live != nil && live.Lineage != "" && !m.VersionID.Provisional() {
		return live.Lineage == m.Lineage() && live.Size == m.Size
	}
	return Write{Target: Target{IfVersion: m.IfVersion}, Result: m.Version}.Landed(live)
}

// FindResult returns the object that an earlier attempt at m has made, or else refusal. stat gives nil or ErrNotFound for no object.
func (m Move) FindResult(ctx context.Context, stat func(context.Context, string) (*Object, error), refusal error) (*Object, error) {
	source, err := stat(ctx, m.Name)
	if Unless(err, ErrNotFound) != nil {
		return nil, err
	}
	if source != nil && source.VersionID == m.VersionID { // The move has not happened, so a matching object at the destination is another client's.
		return nil, refusal
	}
	live, err := stat(ctx, m.To)
	if Unless(err, ErrNotFound) != nil {
		return nil, err
	}
	if !m.MayHaveMade(live) {
		return nil, refusal
	}
	live.Presumed = true
	return live, nil
}
