package fusefs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/fs/namespace"
)

// Connection is what another process needs, besides a descriptor, to go on serving a mount.
type Connection struct {
	Init     []byte // the kernel's first request
	Path     string
	ByParent bool
	Device   string
}

// Point returns where the connection is mounted. It does not look at the directory, since no server may be running.
func (c *Connection) Point() MountPoint {
	return MountPoint{path: c.Path, byParent: c.ByParent, fd: -1, device: c.Device}
}

// Share returns the connection, and a descriptor that keeps it alive. The caller closes that.
func (s *Server) Share() (*Connection, *os.File, error) {
	kept := s.fs.shareDevice(s.fs.fd)
	if kept == nil {
		return nil, nil, errors.New("cannot find this process's descriptor of " + device + "; mount /proc")
	}
	first, err := binary.Append(nil, binary.NativeEndian, s.fs.server.KernelSettings())
	return &Connection{Init: first, Path: s.fs.point.path, ByParent: s.fs.point.byParent, Device: s.Device}, kept, err
}

// Resume is Mount for a connection whose last server has ended. It closes kept.
func Resume(c *Connection, kept *os.File, ns *namespace.Namespace, opts Options) (*Server, error) {
	defer kept.Close()
	fs := newFileSystem(c.Point(), ns, opts)
	err := fs.replayInit(c.Init)
	if err == nil {
		fs.device = fs.shareDevice(int(kept.Fd()))
		err = unix.Dup3(int(fs.device.Fd()), fs.fd, unix.O_CLOEXEC)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot take over the mount on %s: %w", c.Path, err)
	}
	if fs.offers(fuse.CAP_HAS_RESEND) {
		// It fails only if the mount is gone, which Serve then finds.
		_ = binary.Write(fs.device, binary.NativeEndian, fuse.OutHeader{Length: uint32(binary.Size(fuse.OutHeader{})), Status: -fuse.NOTIFY_RESEND})
	}
	return fs.start(c.Device), nil
}

// replayInit makes a server on a socket that holds the kernel's first request, since the kernel sends that only once.
func (fs *fileSystem) replayInit(first []byte) error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(pair[1])
	fs.fd = pair[0]
	_, err = unix.Write(pair[1], first)
	if err != nil {
		return err
	}
	_, options := mountOptions(fs.opts)
	_, err = fuse.NewServer(fs, descriptorPrefix+strconv.Itoa(fs.fd), &options)
	return err
}
