package fusefs

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/observe/waits"
)

// maxTransfer is the most that the kernel puts in one request, unless its limit is raised.
const maxTransfer = 1 << 20

// congestionThreshold is the count of reads under way from which the kernel reads nothing ahead, and asks for
// one page at a time. That takes several times as long, so it lies beyond what two thousand readers reach.
const congestionThreshold = 4096

// Options configures a mount.
type Options struct {
	readpath.Settings
	Source string // shown in the mount table
	// Words are the -o options that no field here stands for, in order.
	Words        []string
	AllowOther   bool
	SerialDirOps bool
	Xattrs       bool
	// For each of these three, 0 chooses the default.
	MaxBackground       int
	CongestionThreshold int
	MaxReadAhead        int64
	KernelParamsFile    string
	StackedCache        bool // the file cache is on an overlay
	// DiskWorks reports whether the file cache's disk is in use.
	DiskWorks func() bool
	Type      string // what follows "fuse." in the mount table
	// Deadline is how long a call waits in an outage, and Outage returns when the present one began.
	Deadline time.Duration
	Outage   func() (since time.Time, failing bool)
	// NoKernelEntries makes the kernel look every name up, so that TTLs follow the namespace's clock alone.
	NoKernelEntries bool
	Metrics         *metrics.Set
	Waits           *waits.Recorder
	Log             *slog.Logger
}

// Server is a mounted file system.
type Server struct {
	Device string // MAJOR:MINOR, or "" if unknown
	fs     *fileSystem
	served chan struct{} // closed when Serve returns
}

// Mount attaches ns to the kernel. Calls wait until Serve.
func Mount(point MountPoint, ns *namespace.Namespace, opts Options) (*Server, error) {
	fs := newFileSystem(point, ns, opts)
	direct, viaHelper := mountOptions(opts)
	others := slices.DeleteFunc(openDevices(), func(fd int) bool { return point.byParent && fd == point.fd })
	err := error(unix.EPERM)
	if !point.byParent {
		_, err = fuse.NewServer(fs, point.path, &direct)
	}
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) {
		if _, err = mounttable.Helper(); err == nil || point.byParent {
			_, err = fuse.NewServer(fs, point.path, &viaHelper)
		}
		if err != nil && os.Geteuid() == 0 && !point.byParent {
			err = errors.New("this process may not mount; start the container with --cap-add SYS_ADMIN")
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cannot mount on %s: %s", point, strings.TrimSpace(err.Error()))
	}
	fs.fd = newDevice(others)
	fs.device = duplicate(fs.fd)
	s := fs.start(point.deviceNumber())
	s.tuneKernel(&direct)
	return s, nil
}

// mountFlags are the options that mount(2) takes as flags and not as text. A zero is the default.
var mountFlags = map[string]uintptr{
	"noatime": unix.MS_NOATIME, "nodiratime": unix.MS_NODIRATIME, "relatime": unix.MS_RELATIME,
	"strictatime": unix.MS_STRICTATIME, "lazytime": unix.MS_LAZYTIME, "nosymfollow": unix.MS_NOSYMFOLLOW, "ro": unix.MS_RDONLY,
	"atime": 0, "diratime": 0, "norelatime": 0, "nostrictatime": 0, "nolazytime": 0, "symfollow": 0,
}

func mountOptions(opts Options) (direct, viaHelper fuse.MountOptions) {
	o := fuse.MountOptions{
		FsName: opts.Source, Name: opts.Type, AllowOther: opts.AllowOther,
		MaxWrite: maxTransfer, MaxReadAhead: int(opts.MaxReadAhead),
		// Any limit on the requests under way would let those that wait for the bucket delay the rest.
		MaxBackground:       cmp.Or(opts.MaxBackground, math.MaxUint16),
		CongestionThreshold: cmp.Or(opts.CongestionThreshold, opts.MaxBackground*3/4, congestionThreshold),
		// With ENODATA in place of ENOSYS, ls -l would send a request for each file.
		DisableXAttrs: !opts.Xattrs, EnableSymlinkCaching: true, ExplicitDataCacheControl: true, DisableSplice: true,
		Logger: slog.NewLogLogger(opts.Log.Handler(), slog.LevelDebug),
		PanicHandler: func(cause any) fuse.Status {
			panic(cause) // a lock may be held, and a dead mount is better than one that hangs
		},
	}
	if opts.SerialDirOps {
		o.DisabledCapabilities = fuse.CAP_PARALLEL_DIROPS
	}
	words := append([]string{"default_permissions"}, opts.Words...)
	if opts.ReadOnly {
		words = append(words, "ro")
	} else {
		o.ExtraCapabilities = fuse.CAP_ATOMIC_O_TRUNC
	}
	if opts.DirectReads {
		o.ExtraCapabilities |= fuse.CAP_DIRECT_IO_ALLOW_MMAP
	}
	// A mount that offers passthrough counts as stacked, which limits what can be mounted over it.
	if opts.NoPassthrough != "" {
		o.DisabledCapabilities |= fuse.CAP_PASSTHROUGH
	} else if opts.StackedCache {
		o.MaxStackDepth = 2
	}
	var flagWords []string
	flags := uintptr(unix.MS_NOSUID | unix.MS_NODEV)
	for _, word := range words {
		name, value, _ := strings.Cut(word, "=")
		switch flag, isFlag := mountFlags[word]; {
		case flag != 0:
			flags, flagWords = flags|flag, append(flagWords, word)
		case isFlag:
		case name == "fsname":
			o.FsName = value
		case name == "subtype":
			o.Name = value
		case name == "max_read":
			size, _ := strconv.Atoi(value)
			o.MaxWrite = min(max(size, os.Getpagesize()), maxTransfer)
		case name == "auto_unmount":
			opts.Log.Warn("-o auto_unmount has no effect; the next mount clears a dead one")
		default:
			o.Options = append(o.Options, word)
		}
	}
	direct, viaHelper = o, o
	direct.DirectMountStrict, direct.DirectMountFlags = true, flags
	viaHelper.Options = slices.Concat(flagWords, o.Options)
	return direct, viaHelper
}

// Serve returns when the file system has been unmounted or drained, and its last call has ended.
func (s *Server) Serve() {
	defer close(s.served)
	s.fs.server.Serve()
	_ = s.fs.device.Close()
}

// Connected reports whether the kernel may still send calls.
func (s *Server) Connected() bool { return s.fs.connected() }

func (fs *fileSystem) connected() bool {
	device, err := fs.device.SyscallConn()
	if err != nil {
		return true // there is no descriptor to ask
	}
	var state [1]unix.PollFd
	err = device.Control(func(fd uintptr) {
		state[0].Fd = int32(fd)
		_, _ = unix.Poll(state[:], 0)
	})
	return err == nil && state[0].Revents&unix.POLLERR == 0
}

// Attached reports whether the mount is known to be on its directory still.
func (s *Server) Attached() bool {
	return !s.fs.point.byParent && s.fs.point.deviceNumber() == s.Device
}

// Detach hides the mount. Serve returns once its last file is closed.
func (s *Server) Detach() error {
	if !s.Attached() {
		return nil // it is gone already, or the process that made it will remove it
	}
	return mounttable.Unmount(s.fs.point.path, true)
}

// ReadPath returns how the kernel reads cached files, and why.
func (s *Server) ReadPath() (readpath.Path, string) {
	policy := s.fs.opener.Policy()
	return policy.Path, policy.Reason
}
