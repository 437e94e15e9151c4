package namespace

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
)

const (
	overwrite = os.O_RDWR | os.O_CREATE | os.O_TRUNC
	appending = os.O_RDWR | os.O_CREATE | os.O_APPEND
	exclusive = os.O_RDWR | os.O_CREATE | os.O_EXCL

	// The weights of a directory's lock.
	shared, sole = 1, 1 << 20
)

// kernel calls a Namespace as Linux and package fusefs do. It caches names, counts lookups, locks a
// directory while its names change, and tries a call once more after ErrStale. It caches no pages.
type kernel struct {
	ctx     context.Context
	ns      *Namespace
	handles atomic.Uint64

	mu             sync.Mutex // guards the rest
	entries        map[nameIn]entry
	lookups        map[nodes.ID]uint32
	users          map[nodes.ID]int
	locks          map[nodes.ID]*semaphore.Weighted
	removed        map[nodes.ID]bool
	notices        []notify.Notice
	closedBackings []int32
	newestBacking  int32
}

type nameIn struct {
	dir  nodes.ID
	name string
}

// entry has the ID 0 for an absent name.
type entry struct {
	id    nodes.ID
	until time.Time
}

func newKernel(ctx context.Context) *kernel {
	return &kernel{
		ctx: ctx, removed: map[nodes.ID]bool{},
		entries: map[nameIn]entry{}, lookups: map[nodes.ID]uint32{}, users: map[nodes.ID]int{}, locks: map[nodes.ID]*semaphore.Weighted{},
	}
}

func (k *kernel) Notify(n notify.Notice) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.notices = append(k.notices, n)
	name := nameIn{nodes.ID(n.Node), n.Name}
	if e, cached := k.entries[name]; cached {
		k.entries[name] = entry{id: e.id}
	}
}

func (k *kernel) Prune(victims []nodes.Victim) {
	for _, v := range victims {
		k.forget(v.ID)
	}
}

// Holds first forgets a node that has lost its name, as Linux does at once.
func (k *kernel) Holds(id nodes.ID) bool {
	k.forget(id)
	return slices.Contains(k.held(), id)
}

func (k *kernel) NewestBacking() int32 {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.newestBacking
}

func (k *kernel) registerBacking() int32 {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.newestBacking++
	return k.newestBacking
}

// send makes a request, and again if its server has been replaced meanwhile.
func (k *kernel) send(request func(*Namespace, Request) error) error {
	for id := Request(k.handles.Add(1)); ; {
		server := k.server()
		err := request(server, id)
		if k.server() == server {
			return err
		}
	}
}

func (k *kernel) server() *Namespace {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.ns
}

func (k *kernel) CloseBacking(id int32) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.closedBackings = append(k.closedBackings, id)
}

func (k *kernel) told(n notify.Notice) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Contains(k.notices, n)
}

// forget drops a node, unless it is in use or has names under it.
func (k *kernel) forget(id nodes.ID) {
	k.mu.Lock()
	count, busy := k.lookups[id], k.users[id] > 0
	for name, e := range k.entries {
		busy = busy || name.dir == id && e.id != 0
	}
	if !busy {
		delete(k.lookups, id)
		maps.DeleteFunc(k.entries, func(name nameIn, e entry) bool { return e.id == id || name.dir == id })
	}
	k.mu.Unlock()
	if !busy && count > 0 {
		k.ns.Forget(k.ns.Nodes.Get(id), count)
	}
}

func (k *kernel) held() []nodes.ID {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Sorted(maps.Keys(k.lookups))
}

// dropCaches forgets every node that is not in use.
func (k *kernel) dropCaches() {
	for before := -1; before != len(k.held()); {
		held := k.held()
		before = len(held)
		for _, id := range held {
			k.forget(id)
		}
	}
}

func (k *kernel) use(id nodes.ID, by int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.users[id] += by
}

func (k *kernel) lock(id nodes.ID, weight int64) (unlock func()) {
	k.mu.Lock()
	if k.locks[id] == nil {
		k.locks[id] = semaphore.NewWeighted(sole)
	}
	lock := k.locks[id]
	k.mu.Unlock()
	_ = lock.Acquire(context.Background(), weight)
	return func() { lock.Release(weight) }
}

func (k *kernel) isRemoved(id nodes.ID) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.removed[id]
}

// call is one attempt at a system call.
type call struct {
	*kernel
	again bool // It uses no cached name.
	used  []nodes.ID
}

func (k *kernel) do(attempt func(c *call) error) (err error) {
	for _, again := range []bool{false, true} {
		c := &call{kernel: k, again: again}
		err = attempt(c)
		k.ns.Record()
		for _, id := range c.used {
			k.use(id, -1)
		}
		if !errors.Is(err, nodes.ErrStale) {
			break
		}
	}
	return err
}

func (c *call) get(id nodes.ID) *nodes.Node { return c.ns.Nodes.Get(id) }

// enter takes a reply that gives a node for a name.
func (c *call) enter(name nameIn, info nodes.Info) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries[name] = entry{info.ID, time.Now().Add(min(info.Valid, 24*time.Hour))}
	c.count(info.ID)
}

// count requires kernel.mu.
func (c *call) count(id nodes.ID) {
	if id != 0 {
		c.lookups[id]++
		c.users[id]++
		c.used = append(c.used, id)
	}
}

// markRemoved requires kernel.mu.
func (c *call) markRemoved(id nodes.ID) {
	c.removed[id] = true
	maps.DeleteFunc(c.entries, func(name nameIn, _ entry) bool { return name.dir == id })
}

// step returns 0 for an absent name. A name that is cached is checked without its directory's lock.
func (c *call) step(name nameIn, locked bool) (nodes.ID, error) {
	c.mu.Lock()
	e := c.entries[name]
	c.users[e.id]++
	c.used = append(c.used, e.id)
	c.mu.Unlock()
	if !c.again && time.Now().Before(e.until) {
		return e.id, nil
	}
	if e.id != 0 {
		info, err := c.ns.Lookup(c.ctx, c.get(name.dir), name.name)
		if err != nil {
			return 0, err
		}
		c.mu.Lock()
		c.count(info.ID)
		if c.entries[name].id == e.id && info.ID == e.id {
			c.entries[name] = entry{e.id, time.Now().Add(min(info.Valid, 24*time.Hour))}
		}
		c.mu.Unlock()
		if info.ID == e.id {
			return e.id, nil
		}
		c.used = slices.Delete(c.used, slices.Index(c.used, e.id), slices.Index(c.used, e.id)+1)
		c.use(e.id, -1)
	}
	if !locked {
		defer c.lock(name.dir, shared)()
	}
	if c.isRemoved(name.dir) {
		return 0, bucket.ErrNotFound
	}
	info, err := c.ns.Lookup(c.ctx, c.get(name.dir), name.name)
	if err == nil {
		c.enter(name, info)
	}
	return info.ID, err
}

func (c *call) existing(name nameIn, locked bool) (nodes.ID, error) {
	id, err := c.step(name, locked)
	if err == nil && id == 0 {
		err = bucket.ErrNotFound
	}
	return id, err
}

func (c *call) walk(where string) (id nodes.ID, err error) {
	id = nodes.RootID
	for _, name := range split(where) {
		id, err = c.existing(nameIn{id, name}, false)
		if err != nil {
			return 0, err
		}
	}
	return id, nil
}

func (c *call) walkToParent(where string) (nameIn, error) {
	dir, name := path.Split(where)
	id, err := c.walk(dir)
	return nameIn{id, name}, err
}

// change runs a change to one name, under its directory's lock.
func (k *kernel) change(where string, change func(c *call, name nameIn) error) error {
	return k.do(func(c *call) error {
		name, err := c.walkToParent(where)
		if err != nil {
			return err
		}
		defer c.lock(name.dir, sole)()
		if c.isRemoved(name.dir) {
			return bucket.ErrNotFound
		}
		return change(c, name)
	})
}

func (k *kernel) tryStat(where string) (info nodes.Info, err error) {
	err = k.do(func(c *call) error {
		id, err := c.walk(where)
		if err == nil {
			info, err = c.ns.GetAttr(c.ctx, c.get(id))
		}
		return err
	})
	return info, err
}

func (k *kernel) make(where string, request func(dir *nodes.Node, name string) (nodes.Info, error)) error {
	return k.change(where, func(c *call, name nameIn) error {
		c.again = true // Linux always checks a name that is to be made
		id, err := c.step(name, true)
		if id != 0 || err != nil {
			return cmp.Or(err, bucket.ErrExists)
		}
		info, err := request(c.get(name.dir), name.name)
		if err == nil {
			c.enter(name, info)
		}
		return err
	})
}

func (k *kernel) mkdir(where string) error {
	return k.make(where, func(dir *nodes.Node, name string) (nodes.Info, error) {
		return k.ns.Mkdir(k.ctx, dir, name, format.NoOwner)
	})
}

func (k *kernel) symlink(where, target string) error {
	return k.make(where, func(dir *nodes.Node, name string) (nodes.Info, error) {
		return k.ns.Symlink(k.ctx, dir, name, target, format.NoOwner)
	})
}

// remove is unlink or rmdir, whichever fits.
func (k *kernel) remove(where string) error {
	return k.change(where, func(c *call, name nameIn) error {
		id, err := c.existing(name, true)
		if err != nil {
			return err
		}
		if c.get(id).IsDir() {
			defer c.lock(id, sole)()
			err = c.ns.Rmdir(c.ctx, c.get(name.dir), name.name)
		} else {
			err = c.send(func(ns *Namespace, r Request) error { return ns.Unlink(c.ctx, r, c.get(name.dir), name.name) })
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if err == nil {
			delete(c.entries, name)
			c.markRemoved(id)
		}
		return err
	})
}

func (k *kernel) rename(oldPath, newPath string) error {
	return k.do(func(c *call) error {
		from, fromErr := c.walkToParent(oldPath)
		to, toErr := c.walkToParent(newPath)
		if fromErr != nil || toErr != nil {
			return errors.Join(fromErr, toErr)
		}
		for _, dir := range slices.Compact([]nodes.ID{min(from.dir, to.dir), max(from.dir, to.dir)}) {
			defer c.lock(dir, sole)()
		}
		id, err := c.existing(from, true)
		if err != nil || c.isRemoved(to.dir) {
			return cmp.Or(err, bucket.ErrNotFound)
		}
		c.again = true // Linux always checks the new name
		target, err := c.step(to, true)
		if err != nil || target == id {
			return err
		}
		if target != 0 {
			defer c.lock(target, sole)()
		}
		err = c.send(func(ns *Namespace, r Request) error {
			return ns.Rename(c.ctx, r, c.get(from.dir), from.name, c.get(to.dir), to.name, true)
		})
		c.mu.Lock()
		defer c.mu.Unlock()
		if err == nil {
			c.entries[to] = entry{id, c.entries[from].until}
			delete(c.entries, from)
			c.markRemoved(target)
		}
		return err
	})
}
