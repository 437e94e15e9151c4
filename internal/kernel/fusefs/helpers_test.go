package fusefs

import (
	"context"
	"encoding/binary"
	"log/slog"
	"math"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/prefetch"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/waits"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const (
	root = fuse.FUSE_ROOT_ID
	ttl  = time.Minute
)

// setup is what a test may choose of a mount and of its kernel.
type setup struct {
	Options
	offered uint64
	journal *namespace.Journal
	disk    *diskcache.Cache
}

func readOnly(s *setup)   { s.ReadOnly = true }
func withXattrs(s *setup) { s.Xattrs = true }
func gVisor(s *setup)     { s.offered &^= fuse.CAP_ATOMIC_O_TRUNC }

// kernel plays the kernel's part. It calls the file system's methods, and receives its notifications on a socket.
type kernel struct {
	testing.TB
	fs     *fileSystem
	bucket *buckettest.Bucket
	socket int
	unique uint64
	caller uint32 // the thread that makes the calls; 0 is one that cannot be seen
}

// withKernel runs a test under synctest, over a bucket that has the file "f" and the directory "d".
func withKernel(t *testing.T, test func(k *kernel), changes ...func(*setup)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		k := newKernel(t, changes...)
		k.bucket.Store("f", []byte("old"))
		k.bucket.Store("d/inner", nil)
		test(k)
	})
}

// newKernel returns the kernel of a mount of an empty bucket.
func newKernel(t testing.TB, changes ...func(*setup)) *kernel {
	k := &kernel{TB: t, bucket: buckettest.New()}
	s := setup{
		Options: Options{
			Settings: readpath.Settings{Want: readpath.PageCache}, Metrics: metrics.New(), Waits: new(waits.Recorder), Log: slog.New(slog.DiscardHandler),
			DiskWorks: func() bool { return true }, Outage: func() (time.Time, bool) { return time.Time{}, false },
		},
		offered: fuse.CAP_INIT_EXT | fuse.CAP_ATOMIC_O_TRUNC | fuse.CAP_NO_OPEN_SUPPORT | fuse.CAP_HAS_RESEND | fuse.CAP_HAS_EXPIRE_ONLY | fuse.CAP_DIRECT_IO_ALLOW_MMAP,
	}
	for _, change := range changes {
		change(&s)
	}
	k.connect(s)
	return k
}

// connect resumes a connection that is only a socket.
func (k *kernel) connect(s setup) {
	const opInit = 26
	first := fuse.InitIn{Major: 7, Minor: 40, Flags: uint32(s.offered), Flags2: uint32(s.offered >> 32)}
	first.Opcode, first.Length = opInit, uint32(binary.Size(first))
	encoded, err := binary.Append(nil, binary.NativeEndian, first)
	k.must(err)
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	k.must(err)
	k.socket = pair[0]
	k.Cleanup(func() { _ = unix.Close(k.socket) })
	server, err := Resume(&Connection{Init: encoded}, os.NewFile(uintptr(pair[1]), "device"), k.newNamespace(s), s.Options)
	k.must(err)
	k.fs = server.fs
}

func (k *kernel) newNamespace(s setup) *namespace.Namespace {
	store, err := content.NewStore(content.Options{Disk: s.disk, Memory: 16 << 20, MaxDownloads: 4, DownloadsPerFile: 4, MaxRequest: 8 << 20, Metrics: s.Metrics, Log: s.Log})
	k.must(err)
	k.Cleanup(store.Close)
	cache := index.New(index.Options{TTL: ttl, NegativeTTL: ttl, StatBytes: 1 << 20, TypeBytes: 1 << 20, ImplicitDirs: true, Owners: true, Xattrs: s.Xattrs, Now: time.Now})
	k.Cleanup(cache.Close)
	spooler := upload.New(upload.Options{TempDir: k.TempDir(), MaxBytes: math.MaxInt64, MaxFiles: 4, Log: s.Log, Now: time.Now})
	k.Cleanup(spooler.Close)
	objects := store.Bucket("", "data", k.bucket, content.Access{})
	v := &volume.Volume{Content: objects, Name: "data", Bucket: k.bucket.Open(k.bucket, "data", ""), Tree: cache.Tree(objects, index.TreeOptions{})}
	v.Watcher = prefetch.NewWatcher(k.Context(), v.Scope(), prefetch.Options{Loads: 1})
	ns, err := namespace.New(k.Context(), namespace.Options{
		Bucket: "data", Index: cache, Spooler: spooler, NodeBytes: math.MaxInt64, ReadOnly: s.ReadOnly, Journal: s.journal, Log: s.Log,
		UID: 7, GID: 8, FileMode: 0o644, DirMode: 0o755,
		Attach: func(context.Context, string, *volume.Record) (*volume.Volume, error) { return v, nil },
	})
	k.must(err)
	k.Cleanup(ns.Close)
	return ns
}

func (k *kernel) must(err error) {
	k.Helper()
	if err != nil {
		k.Fatal(err)
	}
}

func (k *kernel) gives(got fuse.Status, want syscall.Errno) {
	k.Helper()
	if got != fuse.Status(want) {
		k.Fatalf("the call gave %v, want %v", got, fuse.Status(want))
	}
}

func (k *kernel) ok(got fuse.Status) {
	k.Helper()
	k.gives(got, 0)
}

func (k *kernel) stored(name, want string) {
	k.Helper()
	if got := k.bucket.Data(name); k.bucket.Object(name) == nil || string(got) != want {
		k.Fatalf("the bucket's %s has %q, want %q", name, got, want)
	}
}

// header returns the start of a new request about a node.
func (k *kernel) header(node uint64) *fuse.InHeader {
	k.unique += 2
	return &fuse.InHeader{NodeId: node, Unique: k.unique, Caller: fuse.Caller{Pid: k.caller}}
}

func (k *kernel) lookup(name string) (entry fuse.EntryOut) {
	k.Helper()
	k.ok(k.fs.Lookup(nil, k.header(root), name, &entry))
	return entry
}

func (k *kernel) setAttr(node uint64, in fuse.SetAttrInCommon) (out fuse.AttrOut) {
	k.Helper()
	in.InHeader = *k.header(node)
	k.ok(k.fs.SetAttr(nil, &fuse.SetAttrIn{SetAttrInCommon: in}, &out))
	return out
}

// file is an open file.
type file struct {
	*kernel
	fuse.OpenOut
	node uint64
}

func (k *kernel) open(name string, flags int) file {
	k.Helper()
	f := file{kernel: k, node: k.lookup(name).NodeId}
	k.ok(k.fs.Open(nil, &fuse.OpenIn{InHeader: *k.header(f.node), Flags: uint32(flags)}, &f.OpenOut))
	return f
}

func (k *kernel) create(name string) file {
	k.Helper()
	var out fuse.CreateOut
	k.ok(k.fs.Create(nil, &fuse.CreateIn{InHeader: *k.header(root), Flags: uint32(os.O_WRONLY), Mode: 0o644}, name, &out))
	return file{kernel: k, OpenOut: out.OpenOut, node: out.NodeId}
}

func (f file) read(offset uint64) (string, fuse.Status) {
	result, status := f.fs.Read(nil, &fuse.ReadIn{InHeader: *f.header(f.node), Fh: f.Fh, Offset: offset}, make([]byte, 64))
	if status != fuse.OK {
		return "", status
	}
	defer result.Done()
	data, status := result.Bytes(make([]byte, 64))
	return string(data), status
}

func (f file) write(offset uint64, data string) {
	f.Helper()
	count, status := f.fs.Write(nil, &fuse.WriteIn{InHeader: *f.header(f.node), Fh: f.Fh, Offset: offset}, []byte(data))
	f.ok(status)
	if int(count) != len(data) {
		f.Fatalf("wrote %d of %d bytes", count, len(data))
	}
}

func (f file) flush() fuse.Status {
	return f.fs.Flush(nil, &fuse.FlushIn{InHeader: *f.header(f.node), Fh: f.Fh})
}

func (f file) release() { f.fs.Release(nil, &fuse.ReleaseIn{InHeader: *f.header(f.node), Fh: f.Fh}) }

// fail gives every later request to the bucket the same fate.
func (k *kernel) fail(fate buckettest.Fate) {
	k.bucket.SetRule(func(buckettest.Request) buckettest.Fate { return fate })
}
