// Package fusefs translates between the kernel's FUSE protocol and a namespace. It chooses the
// errno of each failure, and how much of the reading the kernel does by itself.
package fusefs

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/logging"
	"github.com/cistern-fs/cistern/internal/metrics"
	"github.com/cistern-fs/cistern/internal/namespace"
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
	ns     *namespace.Namespace
	opts   Options
	server *fuse.Server
	device *os.File // a copy of the server's, or nil
	ops    [len(opNames)]*metrics.Op
	trace  bool
	// foreignPIDs means that another process mounted, perhaps in another PID namespace.
	foreignPIDs bool

	paths readPaths

	dirsMu  sync.Mutex
	dirs    map[uint64]*namespace.Dir
	lastDir uint64
}

func newFileSystem(ns *namespace.Namespace, opts Options) *fileSystem {
	fs := &fileSystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(), ns: ns, opts: opts, dirs: map[uint64]*namespace.Dir{},
		trace: opts.Log.Enabled(context.Background(), logging.LevelTrace),
	}
	for i, name := range opNames {
		fs.ops[i] = opts.Metrics.Op(name)
	}
	return fs
}

func (fs *fileSystem) Init(server *fuse.Server) {
	fs.server = server
	fs.paths.init(server, fs.opts)
	fs.ns.Start(fs)
}

func (fs *fileSystem) node(id uint64) *namespace.Node { return fs.ns.Node(namespace.ID(id)) }

// call is one request, from begin to end.
type call struct {
	*caller
	fs    *fileSystem
	op    op
	node  *namespace.Node
	start time.Time
}

func (fs *fileSystem) begin(o op, interrupt <-chan struct{}, h *fuse.InHeader) call {
	return call{caller: newCaller(interrupt, fs.thread(h)), fs: fs, op: o, node: fs.node(h.NodeId), start: time.Now()}
}

func (c call) end(err error) fuse.Status {
	errno := errnoOf(err)
	c.fs.ops[c.op].Done(c.start, errno)
	if level := levelOf(errno); level > logging.LevelTrace || c.fs.trace {
		c.log(level, err)
	}
	c.release()
	return fuse.Status(errno)
}

func (c call) log(level slog.Level, err error) {
	log := c.fs.opts.Log.With("op", opNames[c.op], "path", c.fs.ns.Path(c.node), "pid", c.thread, "took", time.Since(c.start))
	if err != nil {
		log.Log(context.Background(), level, "a file system call failed", "error", err)
	} else {
		log.Log(context.Background(), level, "a file system call succeeded")
	}
}
