// Package fusefs mounts a namespace, and translates between it and the kernel's FUSE protocol.
// It chooses the errno of each failure.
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
	"github.com/cistern-fs/cistern/internal/kernel/backing"
	"github.com/cistern-fs/cistern/internal/kernel/proc"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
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

// repeatable reports whether the kernel may send a failed request again within the same system call.
func (o op) repeatable() bool {
	return o == opLookup || o == opGetAttr || o == opOpen || o == opRead || o == opReadDir || o == opReadDirPlus
}

// cause is what a request of this kind usually waits on.
func (o op) cause() waits.Cause {
	if o == opWrite || o == opSync || o == opFlush {
		return waits.Uploads
	}
	return waits.Bucket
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

	opener      backing.Opener
	readerFlags uint32                         // for a file that is opened to read, and is not passed through
	timeouts    *lru.Cache[attempt, time.Time] // when a request last failed in an outage
	threads     *lru.Cache[proc.Thread, seenThread]
}

func newFileSystem(point MountPoint, ns *namespace.Namespace, opts Options) *fileSystem {
	fs := &fileSystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(), ns: ns, opts: opts, point: point,
		trace: opts.Log.Enabled(context.Background(), logging.LevelTrace),
	}
	fs.opener = backing.Opener{Namespace: ns, Register: fs.register, MountedReadOnly: point.MountedReadOnly, Log: opts.Log}
	fs.timeouts, _ = lru.New[attempt, time.Time](maxThreads) // it fails only for a size below 1
	fs.threads, _ = lru.New[proc.Thread, seenThread](maxThreads)
	for i, name := range opNames {
		fs.ops[i] = opts.Metrics.Op(name)
	}
	return fs
}

func (fs *fileSystem) Init(server *fuse.Server) {
	fs.server, fs.offered = server, server.KernelSettings().Flags64()
}

// start is called after Init, once the server's descriptor is connected to the kernel.
func (fs *fileSystem) start(deviceNumber string) *Server {
	_, errno := fs.register(-1) // the kernel checks privilege before it looks at the descriptor
	policy := readpath.Choose(fs.opts.Settings, readpath.Kernel{
		Passthrough: fs.offers(fuse.CAP_PASSTHROUGH), NoOpen: fs.offers(fuse.CAP_NO_OPEN_SUPPORT), DirectMmap: fs.offers(fuse.CAP_DIRECT_IO_ALLOW_MMAP),
		Privileged: errno == syscall.EBADF, Release: proc.KernelRelease(), AvoidReclaim: proc.BecomeIOFlusher,
		MountedByParent: fs.point.byParent, OpensEnded: fs.ns.NoOpen(),
	})
	fs.readerFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH
	if policy.DirectIO {
		fs.readerFlags |= fuse.FOPEN_DIRECT_IO
	} else if fs.opts.DirectReads {
		fs.opts.Log.Warn("--experimental-o-direct is ignored, since it would break mmap before Linux 6.6")
	}
	fs.opener.Start(policy)
	fs.ns.Start(fs)
	return &Server{Device: deviceNumber, fs: fs, served: make(chan struct{})}
}

func (fs *fileSystem) offers(capability uint64) bool { return fs.offered&capability != 0 }

// onLinux is false under gVisor, which takes no negative entry. Every Linux offers atomic O_TRUNC, and gVisor does not.
func (fs *fileSystem) onLinux() bool { return fs.offers(fuse.CAP_ATOMIC_O_TRUNC) }

func (fs *fileSystem) node(id uint64) *nodes.Node { return fs.ns.Nodes.Get(nodes.ID(id)) }

// serve runs the handler of a request, and counts and logs it.
func (fs *fileSystem) serve(o op, interrupt <-chan struct{}, h *fuse.InHeader, handle func(*call) error) fuse.Status {
	r := request{op: o, unique: h.Unique, node: fs.node(h.NodeId), start: time.Now(), interrupt: interrupt, cause: o.cause()}
	if r.node == nil { // an earlier server died before it had recorded the node
		return fuse.Status(syscall.ESTALE)
	}
	if !fs.point.byParent { // otherwise the ID may be one of another PID namespace
		r.thread = proc.Thread(h.Pid)
	}
	c := calls.Get().(*call)
	c.request, c.fs, c.reportedUntil = r, fs, r.start
	defer c.release()
	err := c.run(handle)
	awaited := o != opRelease && o != opReleaseDir // the kernel sends those in the background
	if awaited {
		fs.ns.Record()
	} else {
		fs.ns.RecordLater()
	}
	errno := errnoOf(err)
	took := fs.ops[o].Done(c.start, errno)
	if awaited && took >= waits.Least {
		c.reportWait(c.cause, c.start.Add(took))
	}
	if level := levelOf(errno); level > logging.LevelTrace || fs.trace {
		c.log(level, err)
	}
	return fuse.Status(errno)
}

// run puts the handler's requests under a span, if calls are traced.
func (c *call) run(handle func(*call) error) error {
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
func (c *call) newHandle() uint64 { return c.unique &^ resent }

// newFileHandle first releases what an earlier server opened for the same request, unless that is a writer.
func (c *call) newFileHandle() openfile.Handle {
	h := openfile.Handle(c.newHandle())
	if c.unique&resent != 0 && c.fs.ns.Files.WriterNode(h) == nil {
		_ = c.fs.ns.Files.Release(h)
	}
	return h
}

func (c *call) log(level slog.Level, err error) {
	log := c.fs.opts.Log.With("op", opNames[c.op], "path", c.fs.ns.URL(c.node), "pid", uint32(c.thread), "took", time.Since(c.start))
	if err != nil {
		log.Log(context.Background(), level, "a file system call failed", "error", err)
	} else {
		log.Log(context.Background(), level, "a file system call succeeded")
	}
}
