// Package backing opens files for reading as a readpath.Policy decides. For passthrough, it loads
// a file into the cache and registers the cache file with the kernel, which calls that a backing file.
//
// Locks: Opener.passing comes before those of the namespace, and is held across no request to the bucket.
package backing

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/filetype"
	"github.com/cistern-fs/cistern/internal/fs/namespace"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
)

// Opener is safe for concurrent use once Start has returned.
type Opener struct {
	Namespace *namespace.Namespace
	// Register gives the kernel its own reference to a cache file, which holds the file, and returns its ID there.
	Register        func(fd int) (int32, syscall.Errno)
	MountedReadOnly func() bool
	Log             *slog.Logger

	firstOpen sync.Once
	policy    atomic.Pointer[readpath.Policy]
	tally     readpath.Tally
	// passing is locked for reading while a file may begin to be passed through, and for writing to change to no-open.
	passing sync.RWMutex
}

// Start sets the first policy.
func (o *Opener) Start(p readpath.Policy) { o.set(p) }

func (o *Opener) set(p readpath.Policy) {
	old := o.policy.Swap(&p)
	if old == nil || old.Path != p.Path {
		o.Log.Info("kernel read path", "path", string(p.Path), "reason", p.Reason)
	}
}

// Policy returns the present policy.
func (o *Opener) Policy() readpath.Policy { return *o.policy.Load() }

// Open opens n as h, and returns how the kernel is to read it. Passthrough comes with the backing file's ID.
// With NoOpen, h is closed again, and the kernel is to send no more opens.
func (o *Opener) Open(ctx context.Context, h openfile.Handle, n *nodes.Node) (_ readpath.Path, id int32, _ error) {
	o.firstOpen.Do(func() { o.set(o.Policy().CheckReadOnly(o.MountedReadOnly)) })
	files := o.Namespace.Files
	err := files.Open(ctx, h, n, openfile.Access{}, openfile.Nobody)
	if err != nil {
		return "", 0, err
	}
	policy, v := o.Policy(), o.Namespace.Nodes.View(n)
	var offer *openfile.Backing
	if policy.MayPassThrough(v.Size) && !v.Drafted {
		file, version, err := o.hold(ctx, n, &v, policy)
		if err != nil {
			return "", 0, errors.Join(err, files.Release(h))
		}
		defer file.Close()
		if file != nil && suits(policy, &v, file) {
			offer = &openfile.Backing{VersionID: version, Register: func() int32 { return o.register(file) }}
		}
	}
	cached := policy.CountsIfCached(v.Size) && v.Object().Cached() == v.Size

	favoursNoOpen := o.tally.Opened(policy, v.Size, cached)
	if favoursNoOpen && files.PassedThrough() == 0 {
		o.changeToNoOpen()
	}
	// The kernel cannot open a file by itself while that is passed through.
	if o.Policy().Path == readpath.NoOpen && files.PassedThrough() == 0 {
		return readpath.NoOpen, 0, files.Release(h)
	}
	id = o.route(h, offer)
	if id == 0 {
		return readpath.PageCache, 0, nil
	}
	return readpath.Passthrough, id, nil
}

// changeToNoOpen does nothing if a file has begun to be passed through. After the change, none can.
func (o *Opener) changeToNoOpen() {
	o.passing.Lock()
	defer o.passing.Unlock()
	if p := o.Policy(); p.Path == readpath.Passthrough && o.Namespace.Files.PassedThrough() == 0 {
		o.set(p.WithoutOpens())
	}
}

// route is openfile.Table.Route, but withdraws the offer if passthrough has ended.
func (o *Opener) route(h openfile.Handle, offer *openfile.Backing) (id int32) {
	if offer != nil {
		o.passing.RLock()
		defer o.passing.RUnlock()
	}
	if o.Policy().Path != readpath.Passthrough {
		offer = nil
	}
	return o.Namespace.Files.Route(h, offer)
}

// hold returns the cache file that has all of n, or nil. It first loads a file that is likely to be read whole.
func (o *Opener) hold(ctx context.Context, n *nodes.Node, v *nodes.View, p readpath.Policy) (*os.File, bucket.VersionID, error) {
	file, version, err := o.Namespace.Reader.Hold(ctx, n)
	if err != nil {
		return nil, version, err
	}
	watcher := v.Volume.Watcher
	watcher.Opened(v.Dir, &v.Entry, file != nil)
	if file != nil || !watcher.WantsWhole(&v.Entry) || !p.Suits(filetype.Of(v.Name, nil)) {
		return file, version, nil
	}
	v.Object().LoadForOpen(ctx)
	return o.Namespace.Reader.Hold(ctx, n)
}

// suits judges a cached file by its first bytes as well as by its name.
func suits(p readpath.Policy, v *nodes.View, file *os.File) bool {
	head := v.Object().Head(file, filetype.HeadBytes)
	return head != nil && p.Suits(filetype.Of(v.Name, head))
}

// StopLoadIfClosed ends the load of a file into the cache, unless the file is still open.
func (o *Opener) StopLoadIfClosed(n *nodes.Node) {
	if !o.Namespace.Files.IsOpen(n) {
		v := o.Namespace.Nodes.View(n)
		v.Object().StopLoad()
	}
}

// register requires o.passing. It returns 0 if the kernel refuses the file.
func (o *Opener) register(file *os.File) int32 {
	id, errno := o.Register(int(file.Fd()))
	if errno == 0 {
		return id
	}
	if errno != syscall.ENOMEM {
		o.set(o.Policy().Refused(errno))
	}
	return 0
}
