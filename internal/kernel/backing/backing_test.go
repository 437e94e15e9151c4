package backing

import (
	"bytes"
	"context"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/data/rights"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const (
	rootID = 1
	// wholeSize is large enough for a file to be loaded at its open.
	wholeSize = 8 << 20
	largeSize = 2 * diskcache.SmallSize
)

// mount is a read-only mount with a file cache, and is its own kernel.
type mount struct {
	*testing.T
	namespace.Kernel
	opener     Opener
	bucket     *buckettest.Bucket
	handles    openfile.Handle
	registered int32
	refusal    syscall.Errno
}

func (*mount) Notify(notify.Notice) {}
func (*mount) CloseBacking(int32)   {}

func (m *mount) register(int) (int32, syscall.Errno) {
	if m.refusal != 0 {
		return -1, m.refusal
	}
	m.registered++
	return m.registered, 0
}

func withMount(t *testing.T, test func(m *mount)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		m, log := &mount{T: t, bucket: buckettest.New()}, slog.New(slog.DiscardHandler)
		disk, err := diskcache.Open(diskcache.Options{Dir: t.TempDir(), Limit: 1 << 30, Log: log})
		m.must(err)
		t.Cleanup(disk.Close)
		store, err := content.NewStore(content.Options{Disk: disk, Memory: 64 << 20, MaxDownloads: 4, DownloadsPerFile: 4, MaxRequest: 8 << 20, Metrics: metrics.New(), Log: log})
		m.must(err)
		t.Cleanup(store.Close)
		cache := index.New(index.Options{TTL: time.Hour, StatBytes: 1 << 20, TypeBytes: 1 << 20, Now: time.Now})
		t.Cleanup(cache.Close)
		proofs := rights.New(t.Context(), rights.Options{Bucket: m.bucket, TTL: time.Hour})
		objects := store.Bucket("", "data", proofs.Observe(m.bucket), content.Access{Identity: "reader", Proofs: proofs})
		v := &volume.Volume{Content: objects, Name: "data", Tree: cache.Tree(objects, index.TreeOptions{})}
		v.Watcher = prefetch.NewWatcher(t.Context(), v.Scope(), prefetch.Options{WholeFiles: prefetch.Always, Loads: 1})
		ns, err := namespace.New(t.Context(), namespace.Options{
			Bucket: "data", Index: cache, NodeBytes: math.MaxInt64, ReadOnly: true, Log: log,
			Attach: func(context.Context, string, *volume.Record) (*volume.Volume, error) { return v, nil },
		})
		m.must(err)
		t.Cleanup(ns.Close)
		ns.Start(m)
		m.opener = Opener{Namespace: ns, Register: m.register, MountedReadOnly: func() bool { return true }, Log: log}
		m.opener.Start(readpath.Choose(readpath.Settings{ReadOnly: true}, readpath.Kernel{Passthrough: true, Privileged: true, NoOpen: true, Release: "7.0"}))
		test(m)
	})
}

func (m *mount) must(err error) {
	m.Helper()
	if err != nil {
		m.Fatal(err)
	}
}

// store returns the node of a new file that consists of one byte, repeated.
func (m *mount) store(name string, fill byte, size int) *nodes.Node {
	m.Helper()
	m.bucket.Store(name, bytes.Repeat([]byte{fill}, size))
	ns := m.opener.Namespace
	info, err := ns.Lookup(m.Context(), ns.Nodes.Get(rootID), name)
	m.must(err)
	return ns.Nodes.Get(info.ID)
}

// cache is store for a file that is then read into the cache.
func (m *mount) cache(name string, fill byte, size int) *nodes.Node {
	m.Helper()
	n := m.store(name, fill, size)
	v := m.opener.Namespace.Nodes.View(n)
	m.must(v.Object().Load(m.Context(), func(int64) {}))
	synctest.Wait() // The file may still be on its way to the disk.
	return n
}

// opens checks the answer to an open, and returns a function that closes the file.
func (m *mount) opens(n *nodes.Node, wantPath readpath.Path, wantID int32) func() {
	m.Helper()
	m.handles++
	h := m.handles
	path, id, err := m.opener.Open(m.Context(), h, n)
	if path != wantPath || id != wantID || err != nil {
		m.Fatalf("got %s with backing file %d and %v, want %s with %d", path, id, err, wantPath, wantID)
	}
	return func() { m.must(m.opener.Namespace.Files.Release(h)) }
}

func TestOnlyLargeCachedBinaryFilesArePassedThrough(t *testing.T) {
	withMount(t, func(m *mount) {
		m.opens(m.store("cold.bin", 0, largeSize), readpath.PageCache, 0)
		m.opens(m.cache("small.bin", 0, 100), readpath.PageCache, 0)
		m.opens(m.cache("text.bin", 'a', largeSize), readpath.PageCache, 0)
		n := m.cache("cached.bin", 0, largeSize)
		m.opens(n, readpath.Passthrough, 1)
		m.opens(n, readpath.Passthrough, 1)
	})
}

func TestWeightsAreLoadedAtOpenAndLogsAreNot(t *testing.T) {
	withMount(t, func(m *mount) {
		m.opens(m.store("train.log", 0, wholeSize), readpath.PageCache, 0)
		if reads := buckettest.Count(m.bucket.Take(), buckettest.Read); reads != 0 {
			m.Errorf("the open of a log sent %d reads", reads)
		}
		m.opens(m.store("model.safetensors", 0, wholeSize), readpath.Passthrough, 1)
	})
}

func TestOnlyALastingRefusalEndsPassthrough(t *testing.T) {
	for errno, want := range map[syscall.Errno]readpath.Path{syscall.ENOMEM: readpath.Passthrough, syscall.ELOOP: readpath.PageCache} {
		withMount(t, func(m *mount) {
			m.refusal = errno
			m.opens(m.cache("cached.bin", 0, largeSize), readpath.PageCache, 0)
			if got := m.opener.Policy().Path; got != want {
				m.Errorf("after %v, the path is %s", errno, got)
			}
		})
	}
}

func TestOpensEndOnlyOnceNothingIsPassedThrough(t *testing.T) {
	withMount(t, func(m *mount) {
		closeLarge := m.opens(m.cache("cached.bin", 0, largeSize), readpath.Passthrough, 1)
		small := m.cache("small.bin", 0, 100)
		for range 1000 {
			m.opens(small, readpath.PageCache, 0)()
		}
		closeLarge()
		m.opens(small, readpath.NoOpen, 0)
		if m.opener.Namespace.Files.IsOpen(small) {
			m.Error("the last open has left a handle")
		}
	})
}

func TestSidecarEndsOpensOnceItsMountProvesReadOnly(t *testing.T) {
	withMount(t, func(m *mount) {
		m.opener.Start(readpath.Choose(readpath.Settings{}, readpath.Kernel{NoOpen: true, MountedByParent: true, Release: "7.0"}))
		m.opens(m.store("f", 0, 1), readpath.NoOpen, 0)
	})
}

func TestNoFileIsPassedThroughOnceAnotherThreadHasEndedOpens(t *testing.T) {
	withMount(t, func(m *mount) {
		large, small := m.cache("cached.bin", 0, largeSize), m.cache("small.bin", 0, 100)
		var handles atomic.Uint64
		var ended atomic.Bool
		openAndClose := func(n *nodes.Node) {
			h := openfile.Handle(handles.Add(1))
			path, _, err := m.opener.Open(m.Context(), h, n)
			if path == readpath.NoOpen {
				ended.Store(true)
			}
			if err != nil || path == readpath.Passthrough && ended.Load() {
				m.Errorf("an open got %s with %v", path, err)
			}
			_ = m.opener.Namespace.Files.Release(h)
		}
		var all sync.WaitGroup
		for range 4 {
			all.Go(func() {
				for !ended.Load() {
					openAndClose(small)
				}
			})
		}
		for range 100 {
			openAndClose(large)
		}
		all.Wait()
	})
}
