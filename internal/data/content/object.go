package content

import (
	"context"
	"os"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// Object is one version of an object or, if that is appendable, its first Size bytes. It is immutable and holds no resources.
type Object struct {
	Bucket *Bucket
	Name   string
	bucket.Version
	key       diskcache.Key
	cacheable bool
	// checksumUnknown means that a listing gave none, and no Stat has been asked for it yet.
	checksumUnknown bool
}

// Object names a version in the bucket.
func (b *Bucket) Object(name string, v bucket.Version) *Object {
	opts := &b.store.opts
	path := strings.TrimPrefix(b.name, bucket.S3Prefix) + "/" + name
	o := &Object{
		Bucket: b, Name: name, Version: v,
		cacheable: opts.Disk != nil && v.Size > 0 &&
			(opts.Include == nil || opts.Include.MatchString(path)) && (opts.Exclude == nil || !opts.Exclude.MatchString(path)),
	}
	if v.ChecksumKind == bucket.Withheld && v.Size > 0 {
		stated, found := b.checksums.Get(versionKeyOf(name, v.VersionID))
		o.Version, o.checksumUnknown = v.Merge(stated), !found
	}
	o.key = o.keyFor(b.Identity)
	return o
}

// Small reports whether the object is fetched and verified whole before any of it is served.
func (o *Object) Small() bool { return o.key.Small() }

// Cacheable reports whether the disk cache is on and takes this object.
func (o *Object) Cacheable() bool { return o.cacheable }

// Footprint estimates the space that the object takes in the disk cache.
func (o *Object) Footprint() int64 { return (o.Size+4095)/4096*4096 + 128 }

func (o *Object) blockCount() int64 { return (o.Size + blockSize - 1) / blockSize }

func (o *Object) blockLength(index int64) int64 { return min(blockSize, o.Size-index*blockSize) }

func (o *Object) disk() *diskcache.Cache { return o.Bucket.store.opts.Disk }

// Cached returns how many of the object's bytes are in the disk cache.
func (o *Object) Cached() int64 { return o.cachedUnder(append(o.otherKeys(), o.key)...) }

func (o *Object) cachedUnder(keys ...diskcache.Key) int64 {
	if !o.cacheable {
		return 0
	}
	most, _ := diskcache.Read(o.disk(), func() (most int64) {
		for _, key := range keys {
			most = max(most, o.disk().Cached(key))
		}
		return most
	}, nil)
	return most
}

// Touch records a use that the kernel may serve from its own pages.
func (o *Object) Touch() {
	if o.cacheable {
		o.disk().Touch(o.key)
	}
}

// Hold returns the cache file of a large object that has all of it, or nil. The caller closes it.
func (o *Object) Hold(ctx context.Context) (*os.File, error) {
	if !o.cacheable || o.Small() {
		return nil, nil
	}
	closeFile := func(file *os.File) { _ = file.Close() } // a nil file gives only an error
	f := o.Bucket.store.open(o)
	defer f.close()
	entry := f.entry.Load()
	if entry == nil {
		return nil, nil
	}
	file, _ := diskcache.Read(o.disk(), entry.Hold, closeFile)
	if file == nil {
		return nil, nil
	}
	err := f.checkAccess(ctx)
	if err != nil {
		closeFile(file)
		return nil, err
	}
	f.noteUsed(o.Size)
	return file, nil
}

// MovedTo carries what is cached of o over to the same content under another name or version.
func (o *Object) MovedTo(to *Object) {
	if to.checksumUnknown || o.checksumUnknown {
		o.Discard()
		return
	}
	local, sums := o.retire()
	if o.cacheable && to.cacheable {
		o.disk().Write(func() {
			if finishSeal := o.disk().Move(o.key, to.key); finishSeal != nil {
				spawned := o.Bucket.store.spawn(finishSeal)
				if !spawned {
					finishSeal()
				}
			}
			if o.needsReceipt() {
				o.disk().Move(o.receiptKey(), to.receiptKey())
			}
		})
	} else {
		o.Evict()
	}
	to.inherit(sums) // the file's readers and the kernel's pages move with it
	if local != nil {
		to.Ingest(local)
	}
}

// Evict removes the object from the disk cache, and disturbs no reader.
func (o *Object) Evict() {
	if !o.cacheable {
		return
	}
	keys := append(o.otherKeys(), o.key)
	if o.needsReceipt() {
		keys = append(keys, o.receiptKey())
	}
	o.disk().Write(func() {
		for _, key := range keys {
			o.disk().Remove(key)
		}
	})
}

// Discard frees what is held of a version that is gone, or whose copy is damaged.
func (o *Object) Discard() {
	local, _ := o.retire()
	closeLocal(local)
	o.Evict()
}

// retire ends o's requests and lets its blocks reach the disk. It returns the local copy and the sums, either of which may be nil.
func (o *Object) retire() (local Local, sums *blockSums) {
	s := o.Bucket.store
	f := s.files.take(o)
	if f == nil {
		return nil, s.idleSums.take(o)
	}
	local = f.load.takeLocal()
	f.cancel(bucket.ErrNotFound)
	f.settle()
	return local, f.check.sums
}
