// Package rights remembers where a bucket has lately let a mount read, so that no cache outlasts a right.
//
// A proof belongs to a directory. Any answer that needs the right to read an object proves that object's
// directory, for at most Options.TTL. docs/security.md states the rules for users.
//
// A check of a proven directory takes no lock.
package rights

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"path"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// answerTimeout is how long a reader waits for a check before the bucket is taken to be in an outage.
	answerTimeout = 2 * time.Second
	// maxDirs bounds the memory of the proofs, at about 50 MiB.
	maxDirs = 1 << 18
	// keptRefusals is for how many objects a refusal is remembered.
	keptRefusals = 1 << 16
)

// Object is one version of an object.
type Object struct {
	Name      string
	VersionID bucket.VersionID
}

// Kernel drops the pages that the kernel serves without asking the mount.
type Kernel interface {
	// DropFile and DropDir do not wait. DropDir leaves subdirectories alone.
	DropFile(name string)
	DropDir(dir string)
	// DropAll waits a moment for the kernel.
	DropAll()
}

// Options configures Proofs.
type Options struct {
	// Bucket answers the checks. It has no rate limit, or a mount could throttle itself into an outage.
	Bucket bucket.Reader
	TTL    time.Duration
}

// Proofs is what one mount has proven in one bucket. It is safe for concurrent use.
type Proofs struct {
	Options
	ctx    context.Context // of checks, which outlive a reader that stops waiting
	began  time.Time
	kernel atomic.Pointer[Kernel] // nil before Start

	dirs      sync.Map // *directory, by path
	dirCount  atomic.Int64
	latest    atomic.Pointer[directory] // the last to be served for the first time
	lostAt    atomic.Int64              // when a right was last found to be gone, or 0
	clearedAt atomic.Int64              // when a refusal was last found to be harmless, or 0
	outage    atomic.Bool               // the last check got no answer, and nor has any request since

	refused    *lru.Cache[uint64, struct{}] // hashes of the names that need a proof of their own
	anyRefused atomic.Bool
	seed       maphash.Seed
	checks     singleflight.Group
}

// directory is the proof of one directory.
type directory struct {
	path     string
	provenAt atomic.Int64 // when the request was sent, or 0
	// served is a file that a reader has had from it, or nil. Renewals ask about that file.
	served atomic.Pointer[Object]
}

// New returns Proofs whose checks end with ctx.
func New(ctx context.Context, opts Options) *Proofs {
	p := &Proofs{Options: opts, ctx: ctx, began: time.Now(), seed: maphash.MakeSeed()}
	p.refused, _ = lru.New[uint64, struct{}](keptRefusals) // it fails only for a size below 1
	return p
}

// Start comes before the kernel is given any page, and has the proofs renewed in the background.
func (p *Proofs) Start(kernel Kernel) {
	p.kernel.Store(&kernel)
	go p.keepRenewing()
}

func (p *Proofs) tell(drop func(Kernel)) {
	if kernel := p.kernel.Load(); kernel != nil {
		drop(*kernel)
	}
}

// now counts from 1, so that 0 can mean never.
func (p *Proofs) now() int64 { return int64(time.Since(p.began)) + 1 }

func dirOf(name string) string {
	dir, _ := path.Split(name)
	return dir
}

func (p *Proofs) find(dir string) *directory {
	found, _ := p.dirs.Load(dir)
	d, _ := found.(*directory)
	return d
}

func (p *Proofs) findOrAdd(dir string) *directory {
	if d := p.find(dir); d != nil {
		return d
	}
	if p.dirCount.Add(1) > maxDirs {
		p.forgetAll()
	}
	found, _ := p.dirs.LoadOrStore(dir, &directory{path: dir})
	return found.(*directory)
}

func (p *Proofs) forgetAll() {
	p.latest.Store(nil)
	p.dirs.Clear()
	p.dirCount.Store(0)
	p.tell(Kernel.DropAll)
}

// youngerThan reports whether d has a proof of less than that age.
func (p *Proofs) youngerThan(d *directory, age time.Duration) bool {
	at := d.provenAt.Load()
	return at != 0 && time.Duration(p.now()-at) < age
}

// Check returns nil if the mount may serve an object that its identity has been allowed before.
// In an outage it does return nil, unless a refusal came first.
func (p *Proofs) Check(ctx context.Context, o Object) error {
	if p.wasRefused(o.Name) {
		err := p.ask(ctx, o, p.prove)
		if err != nil {
			return err
		}
	}
	d := p.findOrAdd(dirOf(o.Name))
	if !p.youngerThan(d, p.TTL) {
		err := p.awaitProof(ctx, d, o)
		if err != nil {
			return err
		}
	}
	if d.served.Load() == nil {
		p.NoteServed(o)
	}
	return nil
}

// CheckObject returns nil once the bucket has let the mount read this very object.
func (p *Proofs) CheckObject(ctx context.Context, o Object) error {
	key := "read " + strconv.FormatInt(int64(o.VersionID), 10) + " " + o.Name
	select {
	case result := <-p.checks.DoChan(key, func() (any, error) { return nil, p.ask(p.ctx, o, p.readByte) }):
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// NoteServed says that the kernel may hold pages of an object, so that its directory's proof must be renewed.
func (p *Proofs) NoteServed(o Object) {
	d := p.findOrAdd(dirOf(o.Name))
	d.served.CompareAndSwap(nil, &o)
	p.latest.Store(d)
}

// ask sends a check about an object, and acts on a refusal.
func (p *Proofs) ask(ctx context.Context, o Object, check func(context.Context, Object) error) error {
	err := check(ctx, o)
	if isRefusal(err) {
		p.objectRefused(o.Name)
	}
	if err != nil {
		return fmt.Errorf("checking the right to read: %w", err)
	}
	return nil
}

// awaitProof shares one check among the readers of a directory.
func (p *Proofs) awaitProof(ctx context.Context, d *directory, o Object) error {
	lostAt := p.lostAt.Load()
	if justLost := lostAt != 0 && time.Duration(p.now()-lostAt) < p.TTL; justLost && d.provenAt.Load() == 0 { // an outage must not undo that
		return p.ask(ctx, o, p.proveDir)
	}
	if p.outage.Load() { // one check is enough to notice its end
		p.startCheck("outage", o)
		return nil
	}
	select {
	case result := <-p.startCheck("prove "+d.path, o):
		switch {
		case result.Err == nil, errors.Is(result.Err, bucket.ErrUnavailable):
			return nil
		case result.Val != o: // the answer may hold for the other reader's object alone
			return p.ask(ctx, o, p.proveDir)
		}
		return result.Err
	case <-time.After(answerTimeout):
		p.outage.Store(true)
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// startCheck joins the check that has the key, if one is under way. Its result is the object that it asked about.
func (p *Proofs) startCheck(key string, o Object) <-chan singleflight.Result {
	return p.checks.DoChan(key, func() (any, error) { return o, p.ask(p.ctx, o, p.proveDir) })
}
