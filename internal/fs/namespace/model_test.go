package namespace

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

var (
	freshSeeds = flag.Int("model.fresh", 0, "add so many random seeds to the model test")
	onlySeed   = flag.Uint64("model.seed", 0, "run the model test with only this seed")
)

const (
	fixedSeeds = 10
	rounds     = 8 // of each actor
)

// TestModel has several actors use two mounts of one bucket at once, under a schedule and faults that follow from a seed.
// Each seed also runs on a plain store, which has opaque versions, no checksums and no atomic move.
func TestModel(t *testing.T) {
	var seeds []uint64
	for seed := range uint64(fixedSeeds) {
		seeds = append(seeds, seed+1)
	}
	for range *freshSeeds {
		seeds = append(seeds, rand.Uint64())
	}
	if *onlySeed != 0 {
		seeds = []uint64{*onlySeed}
	}
	for _, seed := range seeds {
		inSubWorld(t, fmt.Sprint("seed=", seed), func(w *world) { runModel(w, seed) })
		inSubWorld(t, fmt.Sprint("plain,seed=", seed), func(w *world) {
			w.bucket.Plain = true
			runModel(w, seed)
		})
	}
}

// model is one run. Each file is of a kind whose right content can be told whatever the order of the calls.
type model struct {
	*world
	*scheduler
	here, there *mount
	// harsh means that failed requests are not tried again, so that calls fail.
	harsh bool
	// yardShared means that both mounts rename the directories of the parcels.
	yardShared bool

	mu       sync.Mutex // guards the rest
	made     int
	versions map[string][]string // all that each name has been given, in order
	hotFloor int                 // the first version of "hot" that an open may still get
	lines    map[string]bool     // of the log, and whether their appends were acknowledged
	winners  map[string]string   // of the files that are made with O_EXCL
	parcels  map[string]*parcel
}

func runModel(w *world, seed uint64) {
	s := &scheduler{seed: seed, bucket: w.bucket}
	m := &model{world: w, scheduler: s, versions: map[string][]string{}, lines: map[string]bool{}, winners: map[string]string{}, parcels: map[string]*parcel{}}
	random := s.random("settings")
	s.faultRate, m.harsh = pick(random, 0, 0.03, 0.1), random.IntN(3) == 0
	w.bucket.Hierarchical, w.bucket.ManagedKey, w.bucket.PageSize = random.IntN(3) == 0, random.IntN(4) == 0, pick(random, 2, 0)
	if seed%4 == 1 {
		w.bucket.Hierarchical, w.bucket.Zonal, w.bucket.SizesLag = true, true, true
	}
	if w.bucket.Plain {
		w.bucket.Hierarchical, w.bucket.Zonal, w.bucket.SizesLag, w.bucket.ManagedKey = false, false, false, false
	}
	life, checkAtOpen := pick(random, 0, 50*time.Millisecond, ttl), random.IntN(4) == 0
	choose := func(s *settings) {
		s.caches.TTL, s.caches.NegativeTTL, s.CheckAtOpen, s.supervised = life, life, checkAtOpen, seed%3 == 0
		s.finalize = seed%8 == 5
		s.caches.ListAhead, s.caches.BurstEntries = 2, 100
		if !m.harsh {
			s.wrap = func(b gcs.API) gcs.API {
				return buckettest.Retrying(b, request.Policy{MaxSleep: time.Millisecond})
			}
		}
	}
	m.here, m.there = w.mount(choose), w.mount(choose)
	defer func() {
		if w.Failed() {
			w.Logf("%s\nfaults %v, harsh %v, yard shared %v, hierarchical %v, zonal %v, managed key %v, TTL %v, check at open %v\nto run it again: go test ./internal/fs/namespace -run TestModel -model.seed=%d -count=20",
				s.history(), s.faultRate, m.harsh, m.yardShared, w.bucket.Hierarchical, w.bucket.Zonal, w.bucket.ManagedKey, life, checkAtOpen, seed)
		}
	}()
	for _, name := range []string{"pub/hot", "pub/shared"} {
		w.put(name, m.newVersion(name, random))
	}
	for _, name := range []string{"pub/log", "yard/", "yard/x/", "yard/y/"} {
		w.put(name, "")
	}
	m.yardShared = random.IntN(2) == 0

	actors, owners := map[string]func(){}, []*owner{}
	add := func(name string, on *mount, round func(a *actor)) *actor {
		a := &actor{model: m, name: name, on: on, random: s.random(name)}
		actors[name] = func() {
			for i := 0; i < rounds && !w.Failed(); i++ {
				a.pause()
				round(a)
			}
		}
		return a
	}
	for i, on := range []*mount{m.here, m.here, m.there} {
		o := newOwner(w, fmt.Sprint("own", i))
		o.actor = add(fmt.Sprint("owner", i), on, func(*actor) { o.change(); o.change() })
		owners = append(owners, o)
		add(fmt.Sprint("appender", i), on, (*actor).appendOrLock)
		if !m.yardShared {
			on = m.here
		}
		add(fmt.Sprint("mover", i), on, func(a *actor) { a.move(); a.move() })
	}
	add("replacer", m.here, (*actor).replaceHere)
	add("outsider", m.there, (*actor).replaceThere)
	add("reader0", m.here, (*actor).read)
	add("reader1", m.here, (*actor).read)
	add("walker", m.here, (*actor).walk)
	w.want(s.run(actors), "deadlock: the actors wait, and no request is under way")
	if !w.Failed() {
		m.checkEnd(owners)
	}
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// newData returns bytes that no other call has returned. Some are too many to be fetched in one piece.
func (m *model) newData(random *rand.Rand) string {
	size := 8 + random.IntN(300)
	if random.IntN(24) == 0 {
		size += 2 * mib
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.made++
	return noise(m.made*8, size)
}

func (m *model) newVersion(name string, random *rand.Rand) string {
	data := m.newData(random)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.versions[name] = append(m.versions[name], data)
	return data
}

func (m *model) locked(do func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	do()
}

// actor is one process.
type actor struct {
	*model
	name   string
	on     *mount
	random *rand.Rand
}

func (a *actor) pause() { a.yield(a.name) }

// conflicts are the errors of a call on a name that another client is changing.
var conflicts = []error{nodes.ErrStale, bucket.ErrPrecondition}

// ended notes the outcome of a call, and fails the test for an error that has no excuse.
func (a *actor) ended(what string, err error, excuses ...error) {
	a.note("%s: %s: %v", a.name, what, err)
	if a.harsh && a.faultRate > 0 {
		excuses = slices.Concat(excuses, []error{bucket.ErrUnavailable, dirops.ErrMovedInPart})
	}
	if a.faultRate > 0 { // an upload may be damaged at each attempt
		excuses = slices.Concat(excuses, []error{bucket.ErrChecksum})
	}
	if err != nil && !slices.ContainsFunc(excuses, func(excuse error) bool { return errors.Is(err, excuse) }) {
		a.Errorf("%s: %s: %v", a.name, what, err)
	}
}

// write gives others a turn between its calls.
func (a *actor) write(name string, flags int, data string) error {
	f, err := a.on.openSlowly(name, flags, a.pause)
	if err != nil {
		return err
	}
	a.pause()
	err = f.append(data)
	a.pause()
	return errors.Join(err, f.close())
}

func (a *actor) replace(name, data string) error {
	temp := fmt.Sprint("pub/tmp-", a.name, a.random.Uint32())
	err := a.write(temp, overwrite, data)
	if err != nil {
		return err
	}
	a.pause()
	return a.on.rename(temp, name)
}

func (a *actor) replaceShared(data string) {
	excuses := conflicts
	if a.faultRate > 0 { // nothing shows that a move has landed if its reply is lost and its result replaced
		excuses = slices.Concat(conflicts, []error{bucket.ErrNotFound})
	}
	a.ended("replace shared", a.replace("pub/shared", data), excuses...)
}

// replaceHere is the only writer of "hot".
func (a *actor) replaceHere() {
	if a.random.IntN(4) == 0 {
		a.replaceShared(a.newVersion("pub/shared", a.random))
		return
	}
	data := a.newVersion("pub/hot", a.random)
	err := a.replace("pub/hot", data)
	a.ended("replace hot", err, a.afterFaults()...)
	if err != nil {
		return
	}
	a.locked(func() { a.hotFloor = len(a.versions["pub/hot"]) - 1 })
	if string(a.world.bucket.Data("pub/hot")) != data {
		a.Errorf("an acknowledged rename is not in the bucket")
	}
}

// afterFaults are the errors of a call on a name whose last change may have landed unseen.
func (a *actor) afterFaults() []error {
	if a.harsh && a.faultRate > 0 {
		return conflicts
	}
	return nil
}

func (a *actor) replaceThere() {
	data := a.newVersion("pub/shared", a.random)
	switch a.random.IntN(3) {
	case 0:
		a.put("pub/shared", data)
	case 1:
		a.ended("overwrite shared", a.write("pub/shared", overwrite, data), conflicts...)
	default:
		a.replaceShared(data)
	}
}

// read wants each open file to give one version of its name, whole.
func (a *actor) read() {
	name, excuses, floor := "pub/hot", a.afterFaults(), 0
	if a.random.IntN(3) == 0 {
		name, excuses = "pub/shared", conflicts
	} else {
		a.locked(func() { floor = a.hotFloor })
	}
	f, err := a.on.openSlowly(name, os.O_RDONLY, a.pause)
	a.ended("open "+name, err, excuses...)
	if err != nil {
		return
	}
	got, err := f.readInPieces(min(int(f.size())/3+1, mib), a.pause)
	a.ended("read "+name, errors.Join(err, f.close()), excuses...)
	a.locked(func() {
		if !slices.ContainsFunc(a.versions[name][floor:], func(v string) bool { return v == got || err != nil && strings.HasPrefix(v, got) }) {
			a.Errorf("%s: %s gave %d bytes that are no version of it from number %d on", a.name, name, len(got), floor)
		}
	})
}

func (a *actor) appendOrLock() {
	line := fmt.Sprintf("%s %x\n", a.name, a.random.Uint64())
	if a.random.IntN(3) == 0 {
		a.lockFile(fmt.Sprint("pub/lock", a.random.IntN(3)), line)
		return
	}
	a.locked(func() { a.lines[line] = false })
	err := a.write("pub/log", appending, line)
	a.ended("append "+strings.TrimSpace(line), err, conflicts...)
	a.locked(func() { a.lines[line] = err == nil })
}

func (a *actor) lockFile(name, data string) {
	err := a.write(name, exclusive, data)
	a.ended("lock "+name, err, bucket.ErrExists, bucket.ErrPrecondition)
	a.locked(func() {
		if err == nil && a.winners[name] != "" {
			a.Errorf("%s was made twice with O_EXCL", name)
		}
		if err == nil {
			a.winners[name] = data
		}
	})
}

// walk does what keeps the caches moving under the others, and follows the log.
func (a *actor) walk() {
	switch a.random.IntN(5) {
	case 0:
		a.on.dropCaches()
	case 1:
		// Not an owner's tree, since this also ends directories that exist only for the mount.
		a.on.ns.Invalidate(a.on.ctx, pick(a.random, "pub", "pub/hot", "pub/log"))
	case 2:
		a.tail()
	default:
		names, err := a.on.list("pub")
		a.ended("list", err)
		for _, name := range []string{"hot", "shared", "log"} {
			count := len(slices.DeleteFunc(slices.Clone(names), func(n string) bool { return n != name }))
			if err == nil && count != 1 {
				a.Errorf("%s is listed %d times in %q", name, count, names)
			}
		}
	}
}

func (a *actor) tail() {
	f, err := a.on.tryOpen("pub/log", os.O_RDONLY)
	a.ended("open the log", err, conflicts...)
	if err != nil {
		return
	}
	got, err := f.readInPieces(40, func() {
		a.pause()
		_, _ = a.on.ns.GetAttr(a.on.ctx, f.node())
	})
	a.ended("follow the log", errors.Join(err, f.close()), conflicts...)
	if err != nil {
		got = got[:strings.LastIndexByte(got, '\n')+1]
	}
	a.checkLines(got)
}

// checkLines wants only lines that were appended, each at most once.
func (m *model) checkLines(log string) (seen map[string]bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	seen = map[string]bool{}
	for line := range strings.Lines(log) {
		if _, appended := m.lines[line]; !appended || seen[line] {
			m.Errorf("the line %q is wrong, or comes twice, in the log:\n%s", line, log)
		}
		seen[line] = true
	}
	return seen
}

func (m *model) checkEnd(owners []*owner) {
	b := m.world.bucket
	seen := m.checkLines(string(b.Data("pub/log")))
	for line, acknowledged := range m.lines {
		m.want(seen[line] || !acknowledged, "the acknowledged line %q is lost", line)
	}
	for name, data := range m.winners {
		m.holds(name, data)
	}
	for name, versions := range m.versions {
		m.want(slices.Contains(versions, string(b.Data(name))), "%s holds what nobody wrote", name)
	}
	m.checkParcels()
	for _, o := range owners {
		m.want(o.matchesBucket(), "%s has changed since its last call", o.top)
	}

	time.Sleep(2 * ttl)
	if m.harsh && m.faultRate > 0 { // what could not be removed at once is left to a sweep
		for _, on := range []*mount{m.here, m.there} {
			m.ok(on.remote.Temps().Sweep(m.Context(), time.Now().Add(48*time.Hour)))
		}
	}
	for _, name := range b.Names() {
		// Another mount's rename, or one that fails, takes a temporary object to where only a listing finds it.
		carriedOff := bucket.IsTemp(name) && (m.yardShared || m.harsh && m.faultRate > 0)
		m.want(carriedOff || !isTemporary(name), "the temporary object %s is left", name)
	}
	for _, on := range []*mount{m.here, m.there} {
		for _, name := range b.Names() {
			if !strings.HasSuffix(name, "/") {
				on.reads(name, string(b.Data(name)))
			}
		}
		on.dropCaches()
		count, _ := on.ns.Nodes.Usage()
		m.want(count == 1, "%d nodes are left when the kernel holds only the root", count)
		m.want(on.ns.Files.Uncommitted() == 0 && on.ns.ChangesUnderWay() == 0, "a change is left over")
	}
}
