package content

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"sync/atomic"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/diskcache"
)

// Source is a bucket that content is read from. Use it in place of the bucket that it wraps, so
// that it learns of any Stat that succeeds.
type Source struct {
	bucket.Bucket
	store          *Store
	endpoint, name string
	// A listing does not prove the right to read, and the disk cache may hold what other credentials
	// fetched. So nothing is served from it before this mount has been allowed a Stat.
	proven atomic.Bool
}

// Source wraps the bucket called name. Its endpoint keeps it apart from namesakes in the disk cache.
func (s *Store) Source(endpoint, name string, b bucket.Bucket) *Source {
	return &Source{Bucket: b, store: s, endpoint: endpoint, name: name}
}

// Stat implements bucket.Bucket.
func (src *Source) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	o, err := src.Bucket.Stat(ctx, name)
	if err == nil {
		src.proven.Store(true)
	}
	return o, err
}

// Version is what a listing or a Stat tells of a generation's content.
type Version struct {
	Generation, Size int64
	CRC32C           uint32
	HasCRC32C        bool
}

// Object is one generation of an object. It is immutable and holds no resources.
type Object struct {
	Source *Source
	Name   string
	Version
	key       diskcache.Key
	cacheable bool
}

// Object names a generation in the bucket.
func (src *Source) Object(name string, v Version) *Object {
	opts := &src.store.opts
	path := src.name + "/" + name
	identity := src.endpoint + "\x00" + strconv.FormatInt(v.Generation, 10) + "\x00" + path
	return &Object{
		Source: src, Name: name, Version: v,
		key: diskcache.NewKey(identity, v.Size, v.CRC32C, v.HasCRC32C),
		cacheable: opts.Disk != nil && v.Size > 0 &&
			(opts.Include == nil || opts.Include.MatchString(path)) && (opts.Exclude == nil || !opts.Exclude.MatchString(path)),
	}
}

// Small reports whether the object is fetched and verified whole before any of it is served.
func (o *Object) Small() bool { return o.key.Small() }

// Cacheable reports whether the disk cache is on and takes this object.
func (o *Object) Cacheable() bool { return o.cacheable }

// Footprint estimates the space that the object takes in the disk cache.
func (o *Object) Footprint() int64 { return (o.Size+4095)/4096*4096 + 128 }

func (o *Object) blockCount() int64 { return (o.Size + blockSize - 1) / blockSize }

func (o *Object) blockLength(index int64) int64 { return min(blockSize, o.Size-index*blockSize) }

func (o *Object) disk() *diskcache.Cache { return o.Source.store.opts.Disk }

func (o *Object) prove(ctx context.Context) error {
	if !o.cacheable || o.Source.proven.Load() {
		return nil
	}
	if _, err := o.Source.Stat(ctx, o.Name); err != nil {
		return fmt.Errorf("checking the right to read: %w", err)
	}
	return nil
}

// Cached returns how many of the object's bytes are in the disk cache.
func (o *Object) Cached() int64 {
	if !o.cacheable {
		return 0
	}
	return o.disk().Cached(o.key)
}

// Touch records a use that the kernel may serve from its own pages.
func (o *Object) Touch() {
	if o.cacheable {
		o.disk().Touch(o.key)
	}
}

// Pin returns the sealed cache file of a large object, or nil. The caller closes it.
func (o *Object) Pin(ctx context.Context) *os.File {
	if !o.cacheable || o.Small() {
		return nil
	}
	file := o.disk().Pin(o.key)
	if file != nil && o.prove(ctx) != nil {
		_ = file.Close()
		return nil
	}
	return file
}
