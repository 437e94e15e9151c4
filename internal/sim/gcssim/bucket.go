package gcssim

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	defaultClass = "STANDARD"
	defaultKey   = "projects/test/locations/us/keyRings/test/cryptoKeys/default"
)

// Bucket holds the live generation of each object. Set its fields while no request is under way.
type Bucket struct {
	Name string
	// Descending makes generations count down: the service promises only that they are unique.
	Descending bool
	// Zonal buckets take only appendable writes, and neither compose nor copy.
	Zonal bool
	// SizesLag describes an unfinalized object as it was before its last append.
	SizesLag bool
	// FinalizingRenumbers gives an object a new generation when it is finalized.
	FinalizingRenumbers bool
	// RedirectsAppends ends each append stream that has no routing token with a redirect that gives one.
	RedirectsAppends bool
	// ManagedFolders are listed, in a flat bucket too, to a caller who asks for folders.
	ManagedFolders bool
	// Retention is reported in the bucket's description, and changes nothing else.
	Retention bool
	// Versioned lets a generation be downloaded by its number after it has been replaced or deleted.
	Versioned bool
	// RequesterPays refuses requests that name no billing project.
	RequesterPays bool
	// PageSize, unless 0, caps a page of a listing. Like the service, a bucket otherwise lists
	// 1,000 names a page, or up to 5,000 on request.
	PageSize int
	// ManagedKey puts objects under a customer-managed key, so that listings lack checksums.
	ManagedKey bool

	denied      atomic.Uint32 // the Rights that callers lack
	keyDisabled atomic.Bool
	rightsMu    sync.RWMutex // guards scopes
	scopes      map[scope]Rights

	mu           sync.Mutex // guards the rest
	hierarchical bool
	objects      table[*Object]
	folders      table[time.Time] // when each was made
	operations   map[string]bool
	generations  map[int64]*Object // if Versioned
	lastGen      int64
}

// Put stores data under name, as another client of the bucket would. It does not copy data.
func (b *Bucket) Put(name string, data []byte) *Object {
	return b.PutObject(Object{Name: name}, data)
}

// PutObject is Put with the name and the attributes of attrs.
func (b *Bucket) PutObject(attrs Object, data []byte) *Object {
	attrs.extents, attrs.Size, attrs.CRC32C, attrs.earlier = nil, 0, 0, summary{}
	attrs.grow(data)
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.commit(&attrs)
}

// PutSynthetic stores an object of pseudo-random bytes that takes almost no memory.
func (b *Bucket) PutSynthetic(name string, size int64) *Object {
	return b.PutSyntheticWithHead(name, nil, size)
}

// PutSyntheticWithHead is PutSynthetic for an object that starts with head, such as a format's header. The size includes head.
func (b *Bucket) PutSyntheticWithHead(name string, head []byte, size int64) *Object {
	o := &Object{Name: name}
	o.grow(head)
	for at := rand.Int64N(noiseLength); o.Size < size; at = 0 {
		o.grow(noise()[at:min(at+size-o.Size, noiseLength)])
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.commit(o)
}

// Get returns the live generation of name, or nil.
func (b *Bucket) Get(name string) *Object {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.objects.values[name]
}

// version returns a kept generation of name, or else the live one.
func (b *Bucket) version(name string, generation int64) *Object {
	b.mu.Lock()
	defer b.mu.Unlock()
	live := b.objects.values[name]
	if kept := b.generations[generation]; kept != nil && kept.Name == name && (live == nil || live.Generation != generation) {
		return kept
	}
	return live
}

// Edit changes the attributes of an object, which must exist, as another client would.
// The function gets a copy whose Metadata is not nil, and must not call the bucket.
func (b *Bucket) Edit(name string, edit func(*Object)) *Object {
	b.mu.Lock()
	defer b.mu.Unlock()
	live := b.objects.values[name]
	if live == nil {
		panic("gcssim: no object to edit: " + name)
	}
	edited := *live
	edited.Metadata = map[string]string{}
	maps.Copy(edited.Metadata, live.Metadata)
	edit(&edited)
	b.revise(&edited)
	return &edited
}

// Delete removes name, as another client of the bucket would.
func (b *Bucket) Delete(name string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.objects.remove(name)
}

// Names returns every object name in order.
func (b *Bucket) Names() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.objects.ordered())
}

// Folders returns every folder of a hierarchical bucket in order. Each name ends in a slash.
func (b *Bucket) Folders() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.folders.ordered())
}

// PutFolder makes a folder and its parents in a hierarchical bucket, as another client would.
func (b *Bucket) PutFolder(name string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.makeFolders(folderName(name))
}

// commit makes o the live generation. It requires b.mu.
func (b *Bucket) commit(o *Object) *Object {
	now := time.Now()
	b.lastGen = max(b.lastGen+1, now.UnixMicro())
	o.Generation, o.Metageneration, o.Updated = b.lastGen, 1, now.UTC()
	if b.Descending {
		o.Generation = 1<<53 - b.lastGen
	}
	o.StorageClass = cmp.Or(o.StorageClass, defaultClass)
	if b.ManagedKey {
		o.KMSKey = cmp.Or(o.KMSKey, defaultKey)
	}
	if b.Versioned {
		b.generations[o.Generation] = o
	}
	b.objects.set(o.Name, o)
	b.makeFolders(o.Name[:strings.LastIndexByte(o.Name, '/')+1])
	return o
}

// revise makes o, an edited copy of a live object, its next metageneration. It requires b.mu.
func (b *Bucket) revise(o *Object) {
	o.Metageneration++
	o.Updated = time.Now().UTC()
	b.objects.set(o.Name, o)
}

// makeFolders requires b.mu.
func (b *Bucket) makeFolders(name string) {
	for ; (b.hierarchical || b.ManagedFolders) && name != "" && !b.folders.has(name); name = parentFolder(name) {
		b.folders.set(name, time.Now().UTC())
	}
}

func folderName(name string) string { return strings.TrimSuffix(name, "/") + "/" }

func parentFolder(folder string) string {
	return folder[:strings.LastIndexByte(folder[:len(folder)-1], '/')+1]
}
