// Package fusefs translates between the kernel's FUSE protocol and a namespace. It chooses the
// errno of each failure, and how much of the reading the kernel does by itself.
//
// Locks: each one here guards a few fields, and is held across no call.
package fusefs

import (
	"context"
	"log/slog"
	"os"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	lru "github.com/hashicorp/golang-lru/v2"
	"go.opentelemetry.io/otel/trace"

	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/observe/logging"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

// op is a kind of request. Its name is gcsfuse's, for the metrics.
type op int

const (
	opLookup op = iota
	opGetAttr
	opSetAttr
	opForget
	opMkdir
	opMknod
	opCreate
	opLink
	opSymlink
	opRename
	opRmdir
	opUnlink
	opOpenDir
	opReadDir
	opReadDirPlus
	opReleaseDir
	opOpen
	opRead
	opWrite
	opSync
	opFlush
	opRelease
	opReadlink
	opOther
)

var opNames = [...]string{
	opLookup: "LookUpInode", opGetAttr: "GetInodeAttributes", opSetAttr: "SetInodeAttributes", opForget: "ForgetInode",
	opMkdir: "MkDir", opMknod: "MkNode", opCreate: "CreateFile", opLink: "CreateLink", opSymlink: "CreateSymlink",
	opRename: "Rename", opRmdir: "RmDir", opUnlink: "Unlink",
	opOpenDir: "OpenDir", opReadDir: "ReadDir", opReadDirPlus: "ReadDirPlus", opReleaseDir: "ReleaseDirHandle",
	opOpen: "OpenFile", opRead: "ReadFile", opWrite: "WriteFile", opSync: "SyncFile", opFlush: "FlushFile",
	opRelease: "ReleaseFileHandle", opReadlink: "ReadSymlink", opOther: "Others",
}

// fileSystem answers what it does not implement with ENOSYS, after which the kernel stops asking.
type fileSystem struct {
	fuse.RawFileSystem
	ns      *namespace.Namespace
	opts    Options
	server  *fuse.Server
	offered uint64   // the kernel's capabilities
	fd      int      // the server's descriptor of the device, or -1
	device  *os.File // a copy of that, or nil
	ops     [len(opNames)]*metrics.Op
	trace   bool
	point   MountPoint

	paths   readPaths
	outages outages
	threads *lru.Cache[uint32, seenThread]
}

func newFileSystem(ns *namespace.Namespace, opts Options) *fileSystem {
	fs := &fileSystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(), ns: ns, opts: opts,
		trace: opts.Log.Enabled(context.Background(), logging.LevelTrace),
	}
	fs.threads, _ = lru.New[uint32, seenThread](keptThreads) // it fails only for a size below 1
	for i, name := range opNames {
		fs.ops[i] = opts.Metrics.Op(name)
	}
	return fs
}

func (fs *fileSystem) Init(server *fuse.Server) {
	fs.server, fs.offered = server, server.KernelSettings().Flags64()
}

// start follows Init, once the server's descriptor leads to the kernel.
func (fs *fileSystem) start() {
	fs.paths.init(fs)
	fs.ns.Start(fs)
}

// onLinux is false under gVisor, which offers no atomic O_TRUNC as every Linux does. It also takes no negative entry.
func (fs *fileSystem) onLinux() bool { return fs.offered&fuse.CAP_ATOMIC_O_TRUNC != 0 }

func (fs *fileSystem) node(id uint64) *nodes.Node { return fs.ns.Nodes.Get(nodes.ID(id)) }

// call is one request, while it is being served.
type call struct {
	*caller
	op     op
	node   *nodes.Node
	start  time.Time
	unique uint64
}

// serve runs the handler of a request, and counts and logs it.
func (fs *fileSystem) serve(o op, interrupt <-chan struct{}, h *fuse.InHeader, handle func(call) error) fuse.Status {
	c := call{op: o, node: fs.node(h.NodeId), start: time.Now(), unique: h.Unique}
	if c.node == nil { // a server before this one died before it had recorded the node
		return fuse.Status(syscall.ESTALE)
	}
	c.caller = newCaller(fs, interrupt, request{thread: fs.thread(h), node: h.NodeId, start: c.start, repeatable: o.repeatable(), cause: o.cause()})
	err := c.run(handle)
	if o == opRelease || o == opReleaseDir {
		fs.ns.RecordLater()
	} else {
		fs.ns.Record()
	}
	errno := errnoOf(err)
	took := fs.ops[o].Done(c.start, errno)
	if took >= waits.Least && o != opRelease && o != opReleaseDir { // nobody waits for those
		c.noteWait(c.node, c.foundCause, c.start.Add(took))
	}
	if level := levelOf(errno); level > logging.LevelTrace || fs.trace {
		c.log(level, err)
	}
	c.release()
	return fuse.Status(errno)
}

// run puts the handler's requests under a span, if calls are traced.
func (c call) run(handle func(call) error) error {
	tracer := c.fs.opts.Metrics.Tracer
	if tracer == nil {
		return c.explain(handle(c))
	}
	var span trace.Span
	c.traced, span = tracer.Start(context.Background(), "fs."+opNames[c.op], trace.WithSpanKind(trace.SpanKindServer))
	err := c.explain(handle(c))
	if span.IsRecording() {
		metrics.EndSpan(span, c.fs.ns.URL(c.node), err)
	}
	return err
}

// resent marks the number of a request that an earlier server had read, and did not answer.
const resent = 1 << 63

// newHandle returns a number that no other request of this mount has, under any of its servers.
func (c call) newHandle() uint64 { return c.unique &^ resent }

// newFileHandle first releases what an earlier server opened for the same request, unless that is a writer.
func (c call) newFileHandle() openfile.Handle {
	h := openfile.Handle(c.newHandle())
	if c.unique&resent != 0 && c.fs.ns.Files.WriterNode(h) == nil {
		_ = c.fs.ns.Files.Release(h)
	}
	return h
}

// repeatable reports whether the kernel may send the request again, within one call, after it has failed.
func (o op) repeatable() bool {
	return o == opLookup || o == opGetAttr || o == opOpen || o == opRead || o == opReadDir || o == opReadDirPlus
}

func (c call) log(level slog.Level, err error) {
	log := c.fs.opts.Log.With("op", opNames[c.op], "path", c.fs.ns.URL(c.node), "pid", c.thread, "took", time.Since(c.start))
	if err != nil {
		log.Log(context.Background(), level, "a file system call failed", "error", err)
	} else {
		log.Log(context.Background(), level, "a file system call succeeded")
	}
}
