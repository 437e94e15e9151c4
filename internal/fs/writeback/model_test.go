package writeback

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

var modelNames = []string{"a", "b", "c", "d/", "d/a", "d/b", "d/e/a", "d.a", "f/a", "g"}

// modelFile is an object as it must be. Its write tells it from every other.
type modelFile struct {
	data        string
	write, note string
}

type stepKind uint8

const (
	otherStep     stepKind = iota
	createStep             // of a small file with content
	overwriteStep          // likewise
	barrierStep            // writes an empty or a large file
	removeStep
)

type modelStep struct {
	kind  stepKind
	name  string
	after map[string]modelFile
}

// model makes random changes, and knows from the documented order alone which states the bucket may pass through.
type model struct {
	*world
	random *rand.Rand

	mu      sync.Mutex
	steps   []modelStep
	seen    map[[2]string]bool // the names and writes that the bucket has held
	faulty  bool
	verdict string
}

func (m *model) now() map[string]modelFile { return m.steps[len(m.steps)-1].after }

func (m *model) pick() string { return modelNames[m.random.IntN(len(modelNames))] }

// record comes before the change, which may be sent at once.
func (m *model) record(kind stepKind, name string, edit func(files map[string]modelFile)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	after := maps.Clone(m.now())
	edit(after)
	m.steps = append(m.steps, modelStep{kind, name, after})
}

func (m *model) step() {
	name, other := m.pick(), m.pick()
	old, exists := m.now()[name]
	write, isDir := strconv.Itoa(m.writes+1), strings.HasSuffix(name, "/")
	set := func(kind stepKind, to, data string) {
		m.record(kind, to, func(files map[string]modelFile) { files[to] = modelFile{data: data, write: write} })
	}
	switch choice := m.random.IntN(20); {
	case isDir && !exists:
		set(otherStep, name, "")
		m.write(name, "")
	case exists && (isDir || choice < 4):
		m.record(removeStep, name, func(files map[string]modelFile) { delete(files, name) })
		m.remove(name)
	case exists && choice < 8 && other != name && other != "d/":
		m.record(otherStep, name, func(files map[string]modelFile) { files[other] = old; delete(files, name) })
		m.rename(name, other)
	case exists && choice < 10:
		old.note = strconv.Itoa(len(m.steps))
		m.record(otherStep, name, func(files map[string]modelFile) { files[name] = old })
		m.annotate(name, old.note)
	case old.data != "" && choice < 13:
		set(otherStep, name, old.data+write)
		m.extend(name, name, write)
	case old.data != "" && choice < 14 && other != name && other != "d/":
		set(barrierStep, other, old.data+write)
		m.extend(other, name, write)
	default:
		data, kind := "content "+write, map[bool]stepKind{false: createStep, true: overwriteStep}[exists]
		if size := m.random.IntN(40); size < 6 {
			data, kind = "", barrierStep
		} else if size == 6 {
			data, kind = large()+write, barrierStep
		}
		set(kind, name, data)
		m.write(name, data)
	}
}

func (m *model) checkShown() {
	m.Helper()
	files := m.now()
	for _, name := range modelNames {
		want, exists := files[name]
		o := m.shown(name)
		m.want(exists == (o.VersionID != 0) && o.Metadata["write"] == want.write && o.Metadata["note"] == want.note && o.Size == int64(len(want.data)),
			"step %d: %s shows as %+v, want write %q and note %q", len(m.steps), name, o, want.write, want.note)
		off := max(o.Size-20, 0)
		m.want(m.readRange(name, off, o.Size-off) == want.data[off:], "step %d: %s has wrong bytes", len(m.steps), name)
	}
	q := bucket.Query{Prefix: []string{"", "d/"}[m.random.IntN(2)], Shallow: m.random.IntN(2) == 0, Limit: m.random.IntN(4)}
	var objects, prefixes []string
	for _, name := range slices.Sorted(maps.Keys(files)) {
		rest, inside := strings.CutPrefix(name, q.Prefix)
		first, below, nested := strings.Cut(rest, "/")
		if inside && (!q.Shallow || below == "") {
			objects = append(objects, name)
		}
		if inside && q.Shallow && nested {
			prefixes = append(prefixes, q.Prefix+first+"/")
		}
	}
	stored := m.bucket.Names()
	gotObjects, gotPrefixes := m.list(q)
	stored = append(stored, m.bucket.Names()...)
	gotPrefixes = slices.DeleteFunc(gotPrefixes, func(prefix string) bool { // An append's temporary object makes its directory exist.
		return !slices.Contains(prefixes, prefix) && slices.ContainsFunc(stored, func(name string) bool { return bucket.IsTemp(name) && strings.HasPrefix(name, prefix) })
	})
	gotObjects = slices.DeleteFunc(gotObjects, bucket.IsTemp)
	// A page may end between a placeholder and its prefix, and the next one repeat that.
	m.want(slices.Equal(gotObjects, objects) && slices.Equal(slices.Compact(gotPrefixes), slices.Compact(prefixes)),
		"step %d: %+v lists %q and %q, want %q and %q", len(m.steps), q, gotObjects, gotPrefixes, objects, prefixes)
}

// checkOrder is called before every request, so it sees each state that the bucket is in.
func (m *model) checkOrder() {
	m.mu.Lock()
	defer m.mu.Unlock()
	stored := map[string]string{}
	for _, name := range modelNames {
		if o := m.bucket.Object(name); o != nil {
			stored[name] = o.Metadata["write"]
			m.seen[[2]string{name, stored[name]}] = true
		}
	}
	caughtUp := func(name string, since int) bool {
		return slices.ContainsFunc(m.steps[since:], func(s modelStep) bool { return s.after[name].write == stored[name] })
	}
	for i := 1; i < len(m.steps); i++ {
		s, before := m.steps[i], m.steps[i-1].after
		visible := stored[s.name] == s.after[s.name].write
		if s.kind == removeStep {
			visible = visible && m.seen[[2]string{s.name, before[s.name].write}] && !m.heldEarlier(s.name, i)
		}
		for _, name := range modelNames {
			awaited := s.kind == barrierStep || s.kind == removeStep && before[name].write != "" || s.kind == overwriteStep && m.lastKind(name, i) == createStep
			if visible && awaited && !caughtUp(name, i-1) && m.verdict == "" {
				m.verdict = fmt.Sprintf("step %d, on %s, has overtaken a change to %s; the bucket has %v", i, s.name, name, stored)
			}
		}
	}
}

// heldEarlier reports whether the write that a step removes had been under its name before an earlier absence, which the bucket may be showing.
func (m *model) heldEarlier(name string, step int) bool {
	write, left := m.steps[step-1].after[name].write, false
	for _, s := range slices.Backward(m.steps[:step]) {
		if left && s.after[name].write == write {
			return true
		}
		left = left || s.after[name].write != write
	}
	return false
}

// lastKind returns the kind of the last step before another that changed what has a name.
func (m *model) lastKind(name string, before int) stepKind {
	for i := before - 1; i > 0; i-- {
		if m.steps[i].after[name].write != m.steps[i-1].after[name].write {
			return m.steps[i].kind
		}
	}
	return otherStep
}

func runModel(t *testing.T, seed uint64, killEveryStep bool) {
	inWorld(t, func(w *world) {
		m := &model{world: w, random: rand.New(rand.NewPCG(seed, 1)), steps: []modelStep{{after: map[string]modelFile{}}}, seen: map[[2]string]bool{}, faulty: true}
		fates := rand.New(rand.NewPCG(seed, 2))
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			m.checkOrder()
			fate := buckettest.Fate{Before: time.Duration(fates.IntN(3)) * latency, After: time.Duration(fates.IntN(3)) * latency}
			m.mu.Lock()
			defer m.mu.Unlock()
			switch fault := fates.IntN(10); {
			case !m.faulty || !isChange(r):
			case fault == 0:
				fate.Err = bucket.ErrUnavailable
			case fault == 1:
				fate.LoseReply = true
			}
			return fate
		})
		for range 60 {
			m.step()
			if pause := m.random.IntN(12); pause < 3 {
				pass(time.Duration(pause) * 700 * time.Millisecond)
			}
			if killEveryStep || m.random.IntN(15) == 0 {
				w.remount()
			}
			if m.random.IntN(3) == 0 {
				m.checkShown()
			}
		}
		m.mu.Lock()
		m.faulty = false
		m.mu.Unlock()
		pass(2 * outagePause)
		w.wantEmpty()
		m.checkShown()
		m.checkOrder()
		w.want(m.verdict == "", "%s", m.verdict)
		for name, want := range m.now() {
			w.want(string(w.bucket.Data(name)) == want.data, "the bucket has wrong bytes under %s", name)
		}
		w.want(w.q.Status().Totals.Failed == 0, "failures: %v", w.q.Status().Failures)
	}, func(w *world) { w.bucket.PageSize = 1 + int(seed%5) })
}

var modelSeeds = flag.Uint64("seeds", 6, "how many runs TestModel makes of each kind")

func TestModel(t *testing.T) {
	for seed := range *modelSeeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { runModel(t, seed, false) })
		t.Run(fmt.Sprint("killed at every step ", seed), func(t *testing.T) { runModel(t, seed, true) })
	}
}
