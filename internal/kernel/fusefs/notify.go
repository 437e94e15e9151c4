package fusefs

import (
	"encoding/binary"
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
)

const pruneBatch = 4096

// The exported methods here implement namespace.Kernel. They fail only for what the kernel has dropped already.

func (fs *fileSystem) Notify(n notify.Notice) {
	canExpire := fs.device != nil && fs.offers(fuse.CAP_HAS_EXPIRE_ONLY)
	switch {
	case n.Kind == notify.Attributes:
		fs.server.InodeNotify(n.Node, -1, 0)
	case n.Kind == notify.Content:
		fs.server.InodeNotify(n.Node, n.Offset, 0)
	case n.Kind == notify.LastByte:
		fs.server.InodeNotifyStoreCache(n.Node, n.Offset, []byte{n.Byte})
	case canExpire:
		fs.expireEntry(n.Node, n.Name)
	case n.Kind == notify.FileName: // dropping a directory's entry would break the processes whose working directory it is
		fs.server.EntryNotify(n.Node, n.Name)
	}
}

// Prune needs Linux 6.18. Before that, the names of files are dropped one by one, and directories stay.
func (fs *fileSystem) Prune(victims []nodes.Victim) {
	for batch := range slices.Chunk(victims, pruneBatch) {
		ids := make([]uint64, len(batch))
		for i, v := range batch {
			ids[i] = uint64(v.ID)
		}
		status := fs.server.PruneNotify(ids)
		for i := 0; i < len(batch) && status == fuse.ENOSYS; i++ {
			if v, n := batch[i], fs.node(ids[i]); !v.IsDir && n != nil && !fs.ns.Files.IsOpen(n) {
				fs.server.EntryNotify(uint64(v.Parent), v.Name)
			}
		}
	}
}

// Holds drops the node's attributes, for the sake of the error that the kernel gives if it has no such node.
func (fs *fileSystem) Holds(id nodes.ID) bool {
	return fs.server.InodeNotify(uint64(id), -1, 0) != fuse.ENOENT
}

// NewestBacking registers a file in memory, which gets the next ID.
func (fs *fileSystem) NewestBacking() int32 {
	fd, err := unix.MemfdCreate("cistern-probe", unix.MFD_CLOEXEC)
	if err != nil {
		return 0
	}
	defer unix.Close(fd)
	id, errno := fs.register(fd)
	if errno != 0 {
		return 0
	}
	fs.CloseBacking(id)
	return id
}

func (fs *fileSystem) register(fd int) (int32, syscall.Errno) {
	return fs.server.RegisterBackingFd(&fuse.BackingMap{Fd: int32(fd)})
}

func (fs *fileSystem) CloseBacking(id int32) { _ = fs.server.UnregisterBackingFd(id) }

// expireEntry writes the notification itself, since go-fuse cannot set its flag. It needs Linux 6.2.
func (fs *fileSystem) expireEntry(parent uint64, name string) {
	var head struct {
		fuse.OutHeader
		fuse.NotifyInvalEntryOut
	}
	head.OutHeader = fuse.OutHeader{Length: uint32(binary.Size(head) + len(name) + 1), Status: -fuse.NOTIFY_INVAL_ENTRY}
	head.NotifyInvalEntryOut = fuse.NotifyInvalEntryOut{Parent: parent, NameLen: uint32(len(name)), Flags: fuse.EXPIRE_ONLY}
	message, _ := binary.Append(nil, binary.NativeEndian, head)
	_, _ = fs.device.Write(append(append(message, name...), 0))
}
