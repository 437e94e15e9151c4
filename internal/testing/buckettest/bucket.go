// Package buckettest is a gcs.API in memory, whose every request a test can delay, hold or fail.
//
// It suits testing/synctest: it uses no sockets, and waits only on channels and timers. Its one
// mutex is never held during a wait, a rule or a read of the caller's data.
package buckettest

import (
	"bytes"
	"cmp"
	"hash/crc32"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

const (
	defaultClass = "STANDARD"
	defaultKey   = "projects/test/locations/us/keyRings/test/cryptoKeys/default"
)

// Bucket holds the live generation of each object. Set its fields before it is used.
type Bucket struct {
	Hierarchical bool
	Zonal        bool // objects are written by Append alone
	// Plain makes Open return a store with no capabilities, and leaves every object without a checksum.
	Plain     bool
	SizesLag  bool // a listing gives half the size of an unfinalized object
	Retention bool // no object can be replaced, moved or deleted
	// PageSize caps a page of a listing; 0 is bucket.MaxPage.
	PageSize int
	// ManagedKey puts objects under a customer-managed key, so that listings lack checksums.
	ManagedKey bool

	ruleTurn chan struct{} // full while a rule runs; synctest does not see a wait for a mutex

	mu         sync.Mutex // guards the rest
	objects    map[string]*stored
	folders    map[string]time.Time // when each was made
	multiparts map[bucket.Multipart]*multipart
	commits    int64
	rule       func(Request) Fate
	requests   []Request
}

var _ gcs.API = (*Bucket)(nil)

// stored is never changed once it is in the bucket, so it may be read without the mutex.
type stored struct {
	bucket.Object
	data   []byte
	writer *appender // the last to take an unfinalized object over
}

// describe returns a copy that the caller may change, or nil for no object.
func (s *stored) describe() *bucket.Object {
	if s == nil {
		return nil
	}
	o := s.Object
	o.Metadata = maps.Clone(o.Metadata)
	return &o
}

// New returns an empty, flat bucket. Under synctest, call it inside the bubble.
func New() *Bucket {
	return &Bucket{ruleTurn: make(chan struct{}, 1), objects: map[string]*stored{}, folders: map[string]time.Time{}, multiparts: map[bucket.Multipart]*multipart{}}
}

// Store writes an object as another client would.
func (b *Bucket) Store(name string, data []byte) *bucket.Object {
	return b.StoreAttrs(name, data, bucket.Attrs{})
}

// StoreAttrs is Store with attributes.
func (b *Bucket) StoreAttrs(name string, data []byte, attrs bucket.Attrs) *bucket.Object {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.commit(name, bytes.Clone(data), attrs)
}

// Edit changes the attributes of an object, which must exist, as another client would.
// The function gets a Metadata map that is not nil, and must not call the bucket.
func (b *Bucket) Edit(name string, edit func(*bucket.Attrs)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	live := b.objects[name]
	if live == nil {
		panic("buckettest: no object to edit: " + name)
	}
	b.revise(live, edit)
}

// Remove deletes an object, if there is one, as another client would.
func (b *Bucket) Remove(name string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.objects, name)
}

// Object returns the live generation of name, or nil.
func (b *Bucket) Object(name string) *bucket.Object {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.objects[name].describe()
}

// Data returns a copy of an object's content, or nil if there is no such object.
func (b *Bucket) Data(name string) []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	live := b.objects[name]
	if live == nil {
		return nil
	}
	return append([]byte{}, live.data...)
}

// Names returns every object's name, in order.
func (b *Bucket) Names() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Sorted(maps.Keys(b.objects))
}

// Folders returns every folder of a hierarchical bucket, in order. Each name ends in a slash.
func (b *Bucket) Folders() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Sorted(maps.Keys(b.folders))
}

// commit makes a new generation, which keeps data. It requires b.mu.
func (b *Bucket) commit(name string, data []byte, attrs bucket.Attrs) *bucket.Object {
	attrs.Metadata = cloneMetadata(attrs.Metadata)
	attrs.StorageClass = cmp.Or(attrs.StorageClass, defaultClass)
	if b.ManagedKey {
		attrs.KMSKey = cmp.Or(attrs.KMSKey, defaultKey)
	}
	b.commits++
	c := contentOf(data)
	version := bucket.Version{VersionID: scramble(b.commits), Size: c.Size, Checksum: c.CRC32C, ChecksumKind: bucket.CRC32C}
	if b.Plain { // its IDs use all 64 bits
		version = bucket.Version{VersionID: version.VersionID * 0x61c8864680b583eb, Size: c.Size}
	}
	b.objects[name] = &stored{
		Object: bucket.Object{Name: name, Version: version, AttrsID: 1, Updated: time.Now(), Retained: b.Retention, Attrs: attrs},
		data:   data,
	}
	b.makeFolders(folderOf(name))
	return b.objects[name].describe()
}

// revise gives live a new metageneration. It requires b.mu.
func (b *Bucket) revise(live *stored, edit func(*bucket.Attrs)) *bucket.Object {
	next := *live
	next.Metadata = map[string]string{}
	maps.Copy(next.Metadata, live.Metadata)
	edit(&next.Attrs)
	next.Metadata = cloneMetadata(next.Metadata)
	next.AttrsID++
	next.Updated = time.Now()
	b.objects[next.Name] = &next
	return next.describe()
}

// cloneMetadata returns nil for no keys, as the service's replies decode.
func cloneMetadata(metadata map[string]string) map[string]string {
	if len(metadata) == 0 {
		return nil
	}
	return maps.Clone(metadata)
}

// scramble maps 1, 2, 3... to distinct positive numbers that rise and fall, the same in every run.
func scramble(n int64) bucket.VersionID {
	const multiplier, prime = 1_327_217_885, 1<<31 - 1
	return bucket.VersionID(n * multiplier % prime)
}

func contentOf(data []byte) bucket.Content {
	return bucket.Content{Size: int64(len(data)), CRC32C: crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli))}
}

// Open returns a store on top of api, which is b or wraps it, as a mount of the directory root would have.
func (b *Bucket) Open(api gcs.API, name, root string) bucket.Bucket {
	if b.Plain {
		return newPlain(api, name, root)
	}
	can := gcs.Layout{Hierarchical: b.Hierarchical, Zonal: b.Zonal}.Capabilities()
	return gcs.New(api, gcs.Options{Name: name, Root: root, Capabilities: can, Log: slog.New(slog.DiscardHandler)})
}

// Retrying returns api with each request repeated as the policy allows.
func Retrying(api gcs.API, policy request.Policy) gcs.API {
	return gcs.Reliable(api, &request.Runner{Policy: policy, Metrics: metrics.New(), Log: slog.New(slog.DiscardHandler)})
}
