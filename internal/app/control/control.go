// Package control is the socket through which commands reach a running mount.
//
// It carries HTTP and JSON. Its name follows from the mount's device number, so any path inside the
// mount leads to it, and it is abstract, so a crash leaves no file. Each end checks who the other is.
// Anyone may take an abstract name, so a mount that finds its own taken adds a random suffix.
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
	Invalidate(ctx context.Context, r PathsRequest) error
	// Unpin and Evict report once, with the files and bytes that they have acted on.
	Unpin(ctx context.Context, r PathsRequest, report func(Progress)) error
	Evict(ctx context.Context, r PathsRequest, report func(Progress)) error
	// Pins reports each pin under the paths or, with no paths, each that the mount's cache holds.
	Pins(ctx context.Context, r PathsRequest, report func(Pin)) error
	// KeepPins removes the pins of every owner that r leaves out. Those without an owner stay.
	KeepPins(ctx context.Context, r OwnersRequest) error
	// Flush reports what waits, and last what could not be stored.
	Flush(ctx context.Context, r FlushRequest, report func(FlushProgress)) error
	// Upgrade returns once the mount has been handed to another program.
	Upgrade(ctx context.Context, r UpgradeRequest) error
	Describe() Description
	// Connected is false once the kernel has ended the connection, and may have given the device number to another mount.
	Connected() bool
}

// StatusRequest asks about the tree at Path. Unless List is set, only files that the mount knows are counted.
type StatusRequest struct {
	Path  string `json:"path"`
	List  bool   `json:"list"`
	Watch bool   `json:"watch"`
	Brief bool   `json:"brief"` // count no files
}

// WarmRequest loads share number Shard of Shards. With no Shards it loads everything.
type WarmRequest struct {
	Paths        []string `json:"paths"`
	MetadataOnly bool     `json:"metadata_only"`
	Pin          bool     `json:"pin"`
	PinOwner     string   `json:"pin_owner"`
	Shard        uint32   `json:"shard"`
	Shards       uint32   `json:"shards"`
}

// PathsRequest names some trees.
type PathsRequest struct {
	Paths []string `json:"paths"`
}

// FlushRequest covers the whole mount if it has no Paths. Held is a writeback.Held.
type FlushRequest struct {
	Paths []string `json:"paths"`
	Held  string   `json:"held"`
}

// FlushProgress has what waits in the whole mount or, in the last report, the outcome.
type FlushProgress struct {
	Changes  int            `json:"changes"`
	Bytes    int64          `json:"bytes"`
	Failures []WriteFailure `json:"failures"`
	Held     int            `json:"held"`
}

// OwnersRequest names some owners of pins.
type OwnersRequest struct {
	Owners []string `json:"owners"`
}

// UpgradeRequest names the program that is to serve the mount from now on.
type UpgradeRequest struct {
	Program string `json:"program"`
}

// Progress is the state of a warm, whose totals grow until Listed is set, or the outcome of an unpin or an evict.
type Progress struct {
	Listed      bool   `json:"listed"`
	Files       int64  `json:"files"`
	Bytes       int64  `json:"bytes"`
	LoadedFiles int64  `json:"loaded_files"`
	LoadedBytes int64  `json:"loaded_bytes"`
	PinnedFiles int64  `json:"pinned_files"` // that an evict has left
	Warning     string `json:"warning,omitempty"`
}

// Pin is an element of what `cistern pins --json` prints.
type Pin struct {
	Object   string `json:"object"`
	Via      string `json:"via,omitempty"`   // the path that was pinned, if it led to the object through a symlink
	Owner    string `json:"owner,omitempty"` // the Kubernetes volume that made the pin
	Bytes    int64  `json:"bytes"`
	CacheDir string `json:"cache_dir"`
}

// reported is what the lines of a reply can hold.
type reported interface {
	Status | Progress | FlushProgress | Pin
}

// Description says what a mount shows and how, so that a request to mount the same again can be recognised.
type Description struct {
	URL        string            `json:"url"`
	SnapshotID string            `json:"snapshot_id"`
	Settings   map[string]string `json:"settings"`
}

// line is one line of a reply. A reply that is whole ends with one that is Done.
type line[T reported] struct {
	Report *T     `json:"report,omitempty"`
	Error  string `json:"error,omitempty"`
	Done   bool   `json:"done,omitempty"`
}

func peerOf(conn net.Conn) (peer *unix.Ucred, err error) {
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return nil, err
	}
	err = raw.Control(func(fd uintptr) { peer, _ = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err != nil || peer == nil {
		return nil, fmt.Errorf("cannot tell who is at the other end of %s", conn.LocalAddr())
	}
	return peer, nil
}
