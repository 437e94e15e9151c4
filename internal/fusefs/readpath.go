package fusefs

import (
	"fmt"
	"log/slog"
	"os"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/cistern-fs/cistern/internal/config"
	"github.com/cistern-fs/cistern/internal/diskcache"
)

const (
	// No-open cannot be undone and ends passthrough, so it waits for this many opens of small files,
	// and for this many of them to each open of a large one.
	smallOpensForNoOpen = 256
	smallOpensPerLarge  = 16
	// maxBacking bounds the descriptors that passthrough holds.
	maxBacking = 4096
)

// readPaths chooses how the kernel reads each file.
type readPaths struct {
	server      *fuse.Server
	log         *slog.Logger
	readerFlags uint32 // for what is opened only to read, on any mount

	mu           sync.Mutex
	path         config.ReadPath
	reason       string
	mayEndOpens  bool
	small, large int
	files        map[uint64]*largeFile
	backed       int
}

// largeFile is one that is open. The kernel fails an open that differs from the others of its file.
type largeFile struct {
	handles int
	backing *os.File // nil if it is read through the page cache
	id      int32
}

func (p *readPaths) init(server *fuse.Server, opts Options) {
	p.server, p.log, p.files = server, opts.Log, map[uint64]*largeFile{}
	offered := server.KernelSettings().Flags64()
	if opts.DirectReads && offered&fuse.CAP_DIRECT_IO_ALLOW_MMAP != 0 {
		p.readerFlags = fuse.FOPEN_DIRECT_IO
	} else if opts.DirectReads {
		p.log.Warn("--experimental-o-direct is ignored, since it would break mmap before Linux 6.6")
	}
	noPassthrough, noNoOpen := opts.NoPassthrough, ""
	if noPassthrough == "" {
		noPassthrough = passthroughObstacle(server, offered)
	}
	switch {
	case opts.CheckAtOpen:
		noNoOpen = "--strong-consistency-on-open needs to see every open"
	case p.readerFlags != 0:
		noNoOpen = "--experimental-o-direct needs to see every open"
	case offered&fuse.CAP_NO_OPEN_SUPPORT == 0:
		noNoOpen = "this kernel cannot open files by itself"
	}
	const asked = "--kernel-read-path asks for it"
	switch want := opts.ReadPath; {
	case !opts.ReadOnly:
		p.choose(config.ReadPathPageCache, "the mount is writable; the faster paths need -o ro")
	case want == config.ReadPathPageCache, want == config.ReadPathNoOpen && noNoOpen == "", want == config.ReadPathPassthrough && noPassthrough == "":
		p.choose(want, asked)
	case noPassthrough == "":
		p.mayEndOpens = noNoOpen == ""
		p.choose(config.ReadPathPassthrough, "the kernel reads large cached files straight from the cache's disk")
	case noNoOpen == "":
		p.choose(config.ReadPathNoOpen, noPassthrough)
	default:
		p.choose(config.ReadPathPageCache, noPassthrough+", and "+noNoOpen)
	}
}

func passthroughObstacle(server *fuse.Server, offered uint64) string {
	if offered&fuse.CAP_PASSTHROUGH == 0 {
		return "passthrough needs Linux 6.9 or later, built with CONFIG_FUSE_PASSTHROUGH"
	}
	// The kernel checks privilege before it looks at the descriptor.
	if _, errno := server.RegisterBackingFd(&fuse.BackingMap{Fd: -1}); errno != syscall.EBADF {
		return "passthrough needs CAP_SYS_ADMIN"
	}
	return ""
}

func (p *readPaths) choose(path config.ReadPath, reason string) {
	p.path, p.reason = path, reason
	p.log.Info("kernel read path", "path", string(path), "reason", reason)
}

func (p *readPaths) current() (config.ReadPath, string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.path, p.reason
}

// open completes the reply to an open, or reports false if the kernel is to stop sending them.
func (p *readPaths) open(c call, node uint64, out *fuse.OpenOut) bool {
	small := c.fs.ns.Size(c.node) <= diskcache.SmallSize
	var pinned *os.File
	if path, _ := p.current(); path == config.ReadPathPassthrough && !small {
		pinned = c.fs.ns.Pin(c.caller, c.node)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.count(small)
	f := p.files[node]
	if f == nil && !small && p.path == config.ReadPathPassthrough {
		f = &largeFile{}
		if p.files[node] = f; pinned != nil && p.register(f, pinned) {
			pinned = nil
		}
	}
	if pinned != nil {
		_ = pinned.Close()
	}
	if f != nil {
		f.handles++
		out.Fh |= uint64(tracked)
	}
	if f != nil && f.backing != nil {
		out.OpenFlags, out.BackingID = fuse.FOPEN_PASSTHROUGH|fuse.FOPEN_NOFLUSH, f.id
		return true
	}
	return p.path != config.ReadPathNoOpen || p.backed > 0
}

// count switches only while no file is passed through: the kernel could not open that one again.
func (p *readPaths) count(small bool) {
	if !small {
		p.large++
		return
	}
	p.small++
	if p.mayEndOpens && p.path != config.ReadPathNoOpen && p.backed == 0 && p.small >= max(smallOpensForNoOpen, p.large*smallOpensPerLarge) {
		p.choose(config.ReadPathNoOpen, "most files that are opened are small")
	}
}

func (p *readPaths) register(f *largeFile, backing *os.File) bool {
	if p.backed == maxBacking {
		return false
	}
	id, errno := p.server.RegisterBackingFd(&fuse.BackingMap{Fd: int32(backing.Fd())})
	if errno == 0 {
		f.backing, f.id = backing, id
		p.backed++
	} else if reason := fmt.Sprintf("the kernel refuses passthrough to the cache's file system (%v)", errno); p.backed == 0 {
		p.choose(config.ReadPathPageCache, reason)
	}
	return errno == 0
}

func (p *readPaths) release(node uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f := p.files[node]
	if f.handles--; f.handles > 0 {
		return
	}
	if delete(p.files, node); f.backing != nil {
		_ = p.server.UnregisterBackingFd(f.id)
		_ = f.backing.Close()
		p.backed--
	}
}
