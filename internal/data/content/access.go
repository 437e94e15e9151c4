package content

import (
	"context"
	"errors"
	"strconv"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/rights"
)

// Mounts with different rights share the disk cache. Cached bytes are served only if the bucket has once allowed the
// mount's identity that very object, and the proof for its directory is recent (package rights).
//
// A large object has one entry for all identities, and a receipt for each that has been allowed it. For a small
// object a check would take as long as a download, so each identity has its own entry.

// Access says whose mount it is. Its zero value is that of an offline mount, which is served all that the cache holds.
type Access struct {
	Identity string
	Proofs   *rights.Proofs
}

// keyFor returns the key of the entry that an identity reads. An entry of the identity "" has no owner.
func (o *Object) keyFor(identity string) diskcache.Key {
	text := o.Bucket.endpoint + "\x00" + strconv.FormatInt(int64(o.VersionID), 10) + "\x00" + o.Bucket.name + "/" + o.Name
	if identity != "" && !o.Appendable && o.Size <= diskcache.SmallSize {
		text += "\x00" + identity
	}
	check := diskcache.ByOwnSum
	switch {
	case o.Appendable:
		check = diskcache.ByBlock
	case o.VersionID.Provisional() && bucket.IsS3(o.Bucket.name): // The entry is to become that of a version without a checksum.
	case o.HasCRC32C():
		check = diskcache.ByStoreSum
	}
	return diskcache.NewKey(text, o.Size, o.Checksum, check)
}

// otherKeys returns the other entries that a small object can be served from: the one without an owner, and offline those of all identities.
func (o *Object) otherKeys() (keys []diskcache.Key) {
	if !o.Small() || o.VersionID.Provisional() {
		return nil
	}
	for _, identity := range o.Bucket.otherIdentities {
		keys = append(keys, o.keyFor(identity))
	}
	return keys
}

func (o *Object) receiptKey() diskcache.Key {
	return o.key.Receipt(o.Bucket.Identity)
}

func (o *Object) needsReceipt() bool { return o.cacheable && !o.Small() && o.Bucket.Proofs != nil }

func (o *Object) forRights() rights.Object {
	return rights.Object{Name: o.Name, VersionID: o.VersionID}
}

// NotePages says that the kernel may hold pages of an object that no read has brought it: the file was written or renamed, or read under an earlier server.
func (b *Bucket) NotePages(name string, v bucket.Version) {
	if b.Proofs != nil && v.Size > 0 {
		b.Proofs.NoteServed(rights.Object{Name: name, VersionID: v.VersionID})
	}
}

// CheckDirectory returns nil if the mount has a proof for the object's directory.
func (o *Object) CheckDirectory(ctx context.Context) error {
	if o.Bucket.Proofs == nil || o.VersionID.Provisional() {
		return nil
	}
	return o.Bucket.Proofs.Check(ctx, o.forRights())
}

// checkAccess comes after a read and before its reply, so that a read which had to download sends no check.
func (f *file) checkAccess(ctx context.Context) error {
	proofs := f.Bucket.Proofs
	if proofs == nil || f.VersionID.Provisional() { // this mount has just written it
		return nil
	}
	if f.needsReceipt() && !f.findReceipt() {
		err := proofs.CheckObject(ctx, f.forRights())
		if err != nil {
			return err
		}
		f.noteAllowed()
	}
	err := proofs.Check(ctx, f.forRights())
	if errors.Is(err, bucket.ErrPermission) && f.needsReceipt() {
		f.allowed.Store(false)
		f.disk().Write(func() { f.disk().Remove(f.receiptKey()) })
	}
	return err
}

func (f *file) findReceipt() (found bool) {
	if f.allowed.Load() {
		return true
	}
	found, _ = diskcache.Read(f.disk(), func() bool { return f.disk().HasReceipt(f.receiptKey()) }, nil)
	if found {
		f.allowed.Store(true)
	}
	return found
}

// noteAllowed follows any download of a large object. If the receipt cannot be stored, a later read costs one check.
func (f *file) noteAllowed() {
	if f.allowed.Swap(true) || !f.needsReceipt() || f.disk().Err() != nil {
		return
	}
	f.store.spawn(func() {
		returned := f.disk().WatchChange()
		defer returned()
		f.disk().AddReceipt(f.receiptKey())
	})
}

// borrowSmall returns the content of one of otherKeys, or nil. Online, the bucket must first allow this very
// object, and the borrowed entry then gives way to the identity's own.
func (r *request) borrowSmall() (*scratch, error) {
	for _, key := range r.otherKeys() {
		found := r.readGuarded(r.Size, func(p []byte) bool { return r.disk().ReadSmall(key, p) })
		if found == nil {
			continue
		}
		if r.Bucket.Proofs == nil {
			return found, nil
		}
		err := r.Bucket.Proofs.CheckObject(r.ctx, r.forRights())
		if err != nil {
			found.release()
			return nil, err
		}
		r.disk().Write(func() {
			if !r.disk().IsPinned(key) {
				r.disk().Remove(key)
			}
		})
		return found, nil
	}
	return nil, nil
}
