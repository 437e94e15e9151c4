// Package control is the socket through which commands reach a running mount.
//
// It carries HTTP and JSON. Its name follows from the mount's device number, so any path inside the
// mount leads to it, and it is abstract, so a crash leaves no file. Each end checks who the other is.
package control

import (
	"context"
	"fmt"
	"net"

	"golang.org/x/sys/unix"
)

// MaxRequestBytes bounds a request. It holds two million paths of a hundred bytes.
const MaxRequestBytes = 256 << 20

// Service is a mount. Its paths are relative to its root.
type Service interface {
	// Status reports once or, for a watch, until ctx ends.
	Status(ctx context.Context, r StatusRequest, report func(Status)) error
	Warm(ctx context.Context, r WarmRequest, report func(Progress)) error
	Invalidate(ctx context.Context, r InvalidateRequest)
	// Upgrade returns once the mount has been handed to another program.
	Upgrade(ctx context.Context, r UpgradeRequest) error
	// Connected is false once the kernel has let go, and may have given the device number to another mount.
	Connected() bool
}

// StatusRequest asks about the tree at Path. Unless List is set, only files that the mount knows are counted.
type StatusRequest struct {
	Path  string `json:"path"`
	List  bool   `json:"list"`
	Watch bool   `json:"watch"`
}

// WarmRequest loads share number Shard of Shards. With no Shards it loads everything.
type WarmRequest struct {
	Paths        []string `json:"paths"`
	MetadataOnly bool     `json:"metadata_only"`
	Shard        uint32   `json:"shard"`
	Shards       uint32   `json:"shards"`
}

// InvalidateRequest drops what is known of some trees.
type InvalidateRequest struct {
	Paths []string `json:"paths"`
}

// UpgradeRequest names the program that is to serve the mount from now on.
type UpgradeRequest struct {
	Program string `json:"program"`
}

// Progress is the state of a warm. Its totals grow until Listed is set.
type Progress struct {
	Listed      bool   `json:"listed"`
	Files       int64  `json:"files"`
	Bytes       int64  `json:"bytes"`
	LoadedFiles int64  `json:"loaded_files"`
	LoadedBytes int64  `json:"loaded_bytes"`
	Warning     string `json:"warning,omitempty"`
}

// Status is what `cistern status --json` prints. Counts start when the mount's server does.
type Status struct {
	Version    string            `json:"version"`
	PID        int               `json:"pid"`
	Bucket     string            `json:"bucket"`
	MountPoint string            `json:"mount_point"`
	ReadOnly   bool              `json:"read_only"`
	Supervisor *SupervisorStatus `json:"supervisor,omitempty"`

	Path        string `json:"path"`
	Files       int64  `json:"files"`
	Bytes       int64  `json:"bytes"`
	CachedBytes int64  `json:"cached_bytes"`
	// Complete is false if the tree was not listed, so that it may hold more.
	Complete bool `json:"complete"`

	ReadPath       string `json:"read_path"`
	ReadPathReason string `json:"read_path_reason"`

	FileCache FileCacheStatus `json:"file_cache"`
	Metadata  MetadataStatus  `json:"metadata_cache"`

	Requests          int64 `json:"requests"`
	RequestsSaved     int64 `json:"requests_saved"`
	DownloadedBytes   int64 `json:"downloaded_bytes"`
	PrefetchedBytes   int64 `json:"prefetched_bytes"`
	PrefetchUsedBytes int64 `json:"prefetch_used_bytes"`
	UncommittedFiles  int   `json:"uncommitted_files"`
	SpoolBytes        int64 `json:"spool_bytes"`

	Advice []string `json:"advice"`
}

// SupervisorStatus is there for a mount that was made with --supervise.
type SupervisorStatus struct {
	PID      int `json:"pid"`
	Restarts int `json:"restarts"`
	// UpgradeError says why the last upgrade was undone.
	UpgradeError string `json:"upgrade_error,omitempty"`
}

// FileCacheStatus has no Dir if the file cache is off.
type FileCacheStatus struct {
	Dir            string `json:"dir"`
	UsedBytes      int64  `json:"used_bytes"`
	LimitBytes     int64  `json:"limit_bytes"`
	Hits           int64  `json:"hits"`
	Misses         int64  `json:"misses"`
	HitBytes       int64  `json:"hit_bytes"`
	Evictions      int64  `json:"evictions"`
	EvictedBytes   int64  `json:"evicted_bytes"`
	DamagedEntries int64  `json:"damaged_entries"`
	// Disk is "working", or else says why the disk is being left out.
	Disk string `json:"disk"`
}

// MetadataStatus covers the stat and type caches.
type MetadataStatus struct {
	UsedBytes int64 `json:"used_bytes"`
	Hits      int64 `json:"hits"`
	Misses    int64 `json:"misses"`
	Evictions int64 `json:"evictions"`
}

// line is one line of a reply. A reply that is whole ends with one that is Done.
type line[T Status | Progress] struct {
	Report *T     `json:"report,omitempty"`
	Error  string `json:"error,omitempty"`
	Done   bool   `json:"done,omitempty"`
}

// Address returns the socket of the mount whose device is MAJOR:MINOR.
func Address(device string) string { return "@cistern/" + device }

func peerUID(conn net.Conn) (uid int, err error) {
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var cred *unix.Ucred
	if err := raw.Control(func(fd uintptr) { cred, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); err != nil || cred == nil {
		return 0, fmt.Errorf("cannot tell who is at the other end of %s", conn.LocalAddr())
	}
	return int(cred.Uid), nil
}

// Listens reports whether some process has the socket of the mount whose device is MAJOR:MINOR.
func Listens(device string) bool {
	conn, err := new(net.Dialer).DialContext(context.Background(), "unix", Address(device))
	if err != nil {
		return false
	}
	_ = conn.Close()
	return true
}
