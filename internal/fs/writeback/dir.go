package writeback

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/google/renameio/v2"
	"github.com/googleapis/gax-go/v2"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
)

const (
	queuesDir     = "write-back"
	formatVersion = 1
	headerName    = "queue.json"
	stoppingName  = "stopping"
	dataName      = "data"
	// A new server waits handOverWait for the last to let go of the queue, and a new mount stoppingWait for one that is draining it.
	handOverWait = 200 * time.Millisecond
	stoppingWait = 30 * time.Second
	lockPoll     = 20 * time.Millisecond
)

// ErrInUse is for a queue that a running mount has.
var ErrInUse = errors.New("a running mount has this queue")

// Place is what a mount shows. Any later mount of the same place takes up the queue that it leaves.
type Place struct {
	Endpoint string `json:"endpoint"`
	Bucket   string `json:"bucket"`
	Dir      string `json:"dir"` // "" or "a/b/"
}

// header is the content of headerName.
type header struct {
	Format int `json:"format"`
	Place
	// Supervisor names a process which, while it runs, will have a server of its own take the queue over.
	Supervisor string `json:"supervisor,omitempty"`
}

func (h header) checkFormat(path string) error {
	if h.Format != formatVersion {
		return fmt.Errorf("%s has format %d, which needs a later release", path, h.Format)
	}
	return nil
}

// queueDir is the directory of one queue. Its flock says that a mount has it.
type queueDir struct {
	path       string
	lock       *os.File
	handedOver bool
}

func (d *queueDir) dataPath() string { return filepath.Join(d.path, dataName) }

func (d *queueDir) release() { _ = d.lock.Close() }

// remove deletes the header first, so that a directory which is half removed is no queue.
func (d *queueDir) remove() {
	_ = os.Remove(filepath.Join(d.path, headerName))
	_ = os.RemoveAll(d.path)
}

func (d *queueDir) markStopping() { _ = os.WriteFile(filepath.Join(d.path, stoppingName), nil, 0o600) }

func readHeader(path string) (h header, err error) {
	text, err := os.ReadFile(filepath.Join(path, headerName))
	if err == nil {
		err = json.Unmarshal(text, &h)
	}
	return h, err
}

// tryLock fails with ErrInUse if a mount has the lock, or is between two servers. own identifies the caller's supervisor.
func tryLock(dir *os.File, own string) error {
	err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return ErrInUse
	}
	if h, _ := readHeader(dir.Name()); err == nil && h.Supervisor != own && isRunning(h.Supervisor) {
		return cmp.Or(unix.Flock(int(dir.Fd()), unix.LOCK_UN), ErrInUse)
	}
	return err
}

// lockDir waits at most so long, and then returns ErrInUse.
func lockDir(ctx context.Context, path, own string, wait time.Duration) (*queueDir, error) {
	lock, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for since := time.Now(); ; {
		err = tryLock(lock, own)
		if errors.Is(err, ErrInUse) && time.Since(since) < wait && gax.Sleep(ctx, lockPoll) == nil {
			continue
		}
		if err != nil {
			return nil, errors.Join(err, lock.Close())
		}
		return &queueDir{path: path, lock: lock}, nil
	}
}

// inheritDir does not wait for a killed server that is stuck in the kernel, as it may be on a cache disk that hangs. That server
// keeps its lock, but changes nothing more. The lock passes to this one when it is free.
func inheritDir(ctx context.Context, path, own string) (*queueDir, error) {
	d, err := lockDir(ctx, path, own, handOverWait)
	if h, _ := readHeader(path); !errors.Is(err, ErrInUse) || own == "" || h.Supervisor != own {
		return d, err
	}
	lock, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	raw, _ := lock.SyscallConn() // it fails only for a nil file
	go func() { _ = raw.Control(func(fd uintptr) { _ = unix.Flock(int(fd), unix.LOCK_EX) }) }()
	return &queueDir{path: path, lock: lock}, nil
}

// claimDir locks the queue that the mount is to use, and makes it if need be.
func claimDir(ctx context.Context, opts Options) (*queueDir, error) {
	parent, err := privatedir.Open(opts.TempDir, queuesDir)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	d, err := findDir(ctx, parent.Name(), opts)
	if d == nil && err == nil {
		path := filepath.Join(parent.Name(), time.Now().UTC().Format("20060102T150405Z-")+bucket.NewID())
		err = os.Mkdir(path, 0o700)
		if err == nil {
			d, err = lockDir(ctx, path, "", stoppingWait)
		}
	}
	if err != nil {
		return nil, err
	}
	_ = os.Remove(filepath.Join(d.path, stoppingName))
	text, _ := json.Marshal(header{Format: formatVersion, Place: opts.Place, Supervisor: identify(opts.Supervisor)}) // strings always encode
	err = errors.Join(os.MkdirAll(d.dataPath(), 0o700), renameio.WriteFile(filepath.Join(d.path, headerName), text, 0o600, renameio.WithTempDir(d.path)))
	if err != nil {
		d.release()
		return nil, err
	}
	syncDir(parent.Name())
	return d, nil
}

// findDir returns the inherited queue, or else the oldest of the place that no mount has, or else nil.
func findDir(ctx context.Context, parent string, opts Options) (*queueDir, error) {
	if opts.Inherit != "" {
		d, err := inheritDir(ctx, filepath.Join(parent, opts.Inherit), identify(opts.Supervisor))
		if err != nil {
			opts.Log.Error("the last server's write-back queue cannot be taken over", "error", err)
		}
		return d, nil
	}
	entries, err := os.ReadDir(parent)
	for _, e := range entries {
		path := filepath.Join(parent, e.Name())
		h, unreadable := readHeader(path)
		if unreadable != nil || h.Place != opts.Place {
			continue
		}
		if later := h.checkFormat(path); later != nil {
			return nil, later
		}
		var wait time.Duration
		if _, absent := os.Stat(filepath.Join(path, stoppingName)); absent == nil {
			wait = stoppingWait
		}
		d, busy := lockDir(ctx, path, "", wait)
		if busy != nil {
			continue
		}
		if _, gone := readHeader(path); gone == nil {
			return d, nil
		}
		d.release()
	}
	return nil, err
}

// identify returns a text that no other process has had, on this boot or another. It returns "" if there is no such process.
func identify(pid int) string {
	const startTimeField = 19 // after the command
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	stat, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) <= startTimeField || fields[0] == "Z" {
		return ""
	}
	return fmt.Sprintf("%d %s %s", pid, fields[startTimeField], bytes.TrimSpace(boot))
}

func isRunning(identity string) bool {
	number, _, _ := strings.Cut(identity, " ")
	pid, _ := strconv.Atoi(number)
	return identity != "" && identify(pid) == identity
}
