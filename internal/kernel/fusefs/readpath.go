package fusefs

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/filetype"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
)

const (
	// No-open cannot be undone and ends passthrough, so it waits until it would have saved more. It saves
	// two messages at each open of a small file, which matters only if that needs no download. Passthrough
	// saves about as much for each bytesPerOpen of a large one.
	smallOpensForNoOpen = 256
	bytesPerOpen        = 256 << 10
)

// readPaths chooses how the kernel reads each file.
type readPaths struct {
	fs            *fileSystem
	readerFlags   uint32 // for what is opened only to read
	minSize       int64  // of a file that may be passed through
	mayBeReadOnly bool   // another process has mounted, and only that stands in the way of no-open
	lookAgain     sync.Once

	mu          sync.Mutex
	path        readpath.Path
	reason      string
	mayEndOpens bool
	smallOpens  int64 // of files that were cached
	largeBytes  int64 // in the files opened
}

func (p *readPaths) init(fs *fileSystem) {
	opts, offered := &fs.opts, fs.offered
	p.fs, p.readerFlags, p.minSize = fs, fuse.FOPEN_KEEP_CACHE|fuse.FOPEN_NOFLUSH, diskcache.SmallSize+1
	noPassthrough, noNoOpen := opts.NoPassthrough, ""
	if noPassthrough == "" {
		noPassthrough = passthroughObstacle(fs.server, offered)
	}
	switch {
	case opts.DirectReads && offered&fuse.CAP_DIRECT_IO_ALLOW_MMAP != 0:
		p.readerFlags |= fuse.FOPEN_DIRECT_IO
		noNoOpen = "--experimental-o-direct needs to see every open"
	case opts.DirectReads:
		opts.Log.Warn("--experimental-o-direct is ignored, since it would break mmap before Linux 6.6")
	}
	switch {
	case opts.CheckAtOpen:
		noNoOpen = "--strong-consistency-on-open needs to see every open"
	case opts.StopLoadAtClose:
		noNoOpen = "--file-cache-stop-load-at-close needs to see every close"
	case offered&fuse.CAP_NO_OPEN_SUPPORT == 0:
		noNoOpen = "this kernel cannot open files by itself"
	}
	if !opts.ReadOnly {
		p.mayBeReadOnly = fs.point.byParent && noNoOpen == "" && opts.Want != readpath.PageCache && opts.Want != readpath.Passthrough
		p.minSize, noNoOpen = max(p.minSize, opts.WritablePassthroughFrom), "no-open needs -o ro"
	}
	if noNoOpen == "" || p.mayBeReadOnly {
		hazard := avoidReclaimDeadlock(kernelRelease(), becomeIOFlusher)
		if opts.Want != readpath.NoOpen && hazard != "" {
			p.mayBeReadOnly, noNoOpen = false, hazard
		}
	}
	switch want := opts.Want; {
	case fs.ns.NoOpen():
		p.choose(readpath.NoOpen, "an earlier server of this mount chose it")
	case want == readpath.PageCache, want == readpath.NoOpen && noNoOpen == "", want == readpath.Passthrough && noPassthrough == "":
		p.choose(want, "--kernel-read-path asks for it")
	case noPassthrough == "":
		p.mayEndOpens = noNoOpen == ""
		p.choose(readpath.Passthrough, "the kernel reads large cached files straight from the cache's disk")
	case noNoOpen == "":
		p.choose(readpath.NoOpen, noPassthrough)
	default:
		p.choose(readpath.PageCache, noPassthrough+", and "+noNoOpen)
	}
}

func passthroughObstacle(server *fuse.Server, offered uint64) string {
	if offered&fuse.CAP_PASSTHROUGH == 0 {
		return "passthrough needs Linux 6.9 or later, built with CONFIG_FUSE_PASSTHROUGH"
	}
	// The kernel checks privilege before it looks at the descriptor.
	_, errno := server.RegisterBackingFd(&fuse.BackingMap{Fd: -1})
	if errno != syscall.EBADF {
		return "passthrough needs CAP_SYS_ADMIN"
	}
	return ""
}

// choose requires p.mu once requests are being served.
func (p *readPaths) choose(path readpath.Path, reason string) {
	p.path, p.reason = path, reason
	p.fs.opts.Log.Info("kernel read path", "path", string(path), "reason", reason)
}

func (p *readPaths) current() (readpath.Path, string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.path, p.reason
}

// useIfReadOnly is for a sidecar, which starts before any process that has its mount.
func (p *readPaths) useIfReadOnly() {
	if path, _ := p.current(); path != readpath.PageCache || !p.fs.point.MountedReadOnly() {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.choose(readpath.NoOpen, "the mount has turned out to be read-only")
}

// open opens a file to read, or reports false if the kernel is to stop sending opens.
func (p *readPaths) open(c call, flags uint32, out *fuse.OpenOut) (goOn bool, err error) {
	if p.mayBeReadOnly {
		p.lookAgain.Do(p.useIfReadOnly)
	}
	files := p.fs.ns.Files
	h := c.newFileHandle()
	err = files.Open(c.caller, h, c.node, openfile.Access{}, openfile.Nobody)
	if err != nil {
		return true, err
	}
	v := p.fs.ns.Nodes.View(c.node)
	offer, closeOffer, err := p.offer(c, &v)
	if err != nil {
		return true, errors.Join(err, files.Release(h))
	}
	defer closeOffer()
	cached := p.countsCached(&v) && v.Object().Cached() == v.Size

	p.mu.Lock()
	defer p.mu.Unlock()
	p.count(v.Size, cached)
	// While a file is passed through, the kernel could not open it again by itself.
	if p.path == readpath.NoOpen && files.PassedThrough() == 0 {
		return false, files.Release(h)
	}
	if p.path != readpath.Passthrough {
		offer = nil
	}
	out.Fh, out.OpenFlags, out.BackingID = uint64(h), p.readerFlags, files.Route(h, offer)
	if out.BackingID != 0 {
		out.OpenFlags = p.passthroughFlags(flags)
	}
	return true, nil
}

// passthroughFlags sends a descriptor's reads to the mount after all, if the cache's disk has failed or would
// refuse unaligned ones. The kernel allows that on an inode in passthrough, so the file's locks stay on one inode.
func (p *readPaths) passthroughFlags(openFlags uint32) uint32 {
	if openFlags&syscall.O_DIRECT != 0 || !p.fs.opts.DiskWorks() {
		return fuse.FOPEN_PASSTHROUGH | fuse.FOPEN_NOFLUSH | fuse.FOPEN_DIRECT_IO
	}
	return fuse.FOPEN_PASSTHROUGH | fuse.FOPEN_NOFLUSH
}

// suits reports whether a file can be passed through unnoticed. Its readers then see no change: neither
// this mount's, which is therefore refused, nor another client's append.
func (p *readPaths) suits(t filetype.Type) bool {
	if p.fs.opts.ReadOnly {
		return t != filetype.Log
	}
	return t == filetype.Weights
}

// offer returns the cache file that could be passed through, or nil. The kernel keeps its own reference, and with it the pin.
func (p *readPaths) offer(c call, v *nodes.View) (_ *openfile.Backing, done func(), err error) {
	if path, _ := p.current(); path != readpath.Passthrough || v.Size < p.minSize || v.Drafted {
		return nil, func() {}, nil
	}
	wanted := p.suits(filetype.Of(v.Name, nil)) && v.Volume.Watcher.WantsWhole(v.Dir, &v.Entry, func() bool { return onlyPeeks(c.thread) })
	file, version, err := p.fs.ns.Reader.Hold(c.caller, c.node)
	if file == nil && err == nil && wanted {
		v.Object().LoadForOpen(c.caller)
		file, version, err = p.fs.ns.Reader.Hold(c.caller, c.node)
	}
	if file == nil {
		return nil, func() {}, err
	}
	head := v.Object().Head(file, filetype.HeadBytes)
	if head == nil || !p.suits(filetype.Of(v.Name, head)) {
		_ = file.Close()
		return nil, func() {}, nil
	}
	return &openfile.Backing{VersionID: version, Register: func() int32 { return p.register(file) }}, func() { _ = file.Close() }, nil
}

// countsCached reports whether it matters that a file is cached.
func (p *readPaths) countsCached(v *nodes.View) bool {
	path, _ := p.current()
	return p.mayEndOpens && path == readpath.Passthrough && v.Size <= diskcache.SmallSize
}

// count and register require p.mu.

func (p *readPaths) count(size int64, cachedAndSmall bool) {
	if size > diskcache.SmallSize {
		p.largeBytes += size
	}
	if !cachedAndSmall {
		return
	}
	p.smallOpens++
	if p.path == readpath.Passthrough && p.smallOpens >= max(smallOpensForNoOpen, p.largeBytes/bytesPerOpen) && p.fs.ns.Files.PassedThrough() == 0 {
		p.choose(readpath.NoOpen, "most files that are opened are small, and cached")
	}
}

func (p *readPaths) register(backing *os.File) int32 {
	id, errno := p.fs.server.RegisterBackingFd(&fuse.BackingMap{Fd: int32(backing.Fd())})
	if errno == 0 {
		return id
	}
	if errno != syscall.ENOMEM {
		p.choose(readpath.PageCache, fmt.Sprintf("the kernel refuses passthrough to the cache's file system (%v)", errno))
	}
	return 0
}
