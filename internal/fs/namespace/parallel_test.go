package namespace

import (
	"errors"
	"fmt"
	"maps"
	"math/rand"
	"os"
	"reflect"
	"sync"
	"testing"
	"testing/quick"
	"testing/synctest"

	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/opendir"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// fullRecords counts the journal's full records.
func (m *mount) fullRecords() (count int) {
	j, err := journal.Open[record](m.journal, stateFormat)
	m.ok(err)
	m.ok(j.Replay(func(*record) { count++ }, new(inheritance).addBrief))
	return count
}

// A full record pauses every table.
func TestReadersNeedNoFullRecord(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("d/a", "d/b", "d/sub/c")
		m := w.mount(supervised, func(s *settings) { s.ReadOnly = true })
		m.reads("d/a", "d/a")
		m.lacks("d/absent")
		m.lists("d", "a", "b", "sub")
		f := m.open("d/sub/c", os.O_RDONLY)
		f.passThrough()
		w.ok(f.close())
		m.dropCaches()
		m.ns.Record()
		w.want(m.fullRecords() == 1, "the journal has %d full records, and only its first is needed", m.fullRecords())
	})
}

func TestJournalIsRewrittenWhenBriefRecordsHaveFilledIt(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("f")
		m := w.mount(supervised, func(s *settings) { s.ReadOnly = true })
		root, n := m.node(""), m.node("f")
		first, _ := m.currentJournal()
		const lookups = 300_000 // Each takes 16 bytes, and a new journal has room for 4 MiB.
		for range lookups {
			m.ns.Nodes.Hold(root, "f", n)
			m.ns.Record()
		}
		second, _ := m.currentJournal()
		w.want(second != first, "the journal was not rewritten")
		before := m.allNodes()
		m.crash()
		w.want(maps.Equal(m.allNodes(), before) && before[n.ID()].Lookups > lookups, "the nodes were %+v, and are %+v", before, m.allNodes())
	})
}

// allNodes leaves out the root, which each server makes anew.
func (m *mount) allNodes() map[nodes.ID]nodes.NodeRecord {
	resume := m.ns.pause()
	defer resume()
	all := map[nodes.ID]nodes.NodeRecord{}
	m.ns.Nodes.RecordAll(func(r *nodes.Record) bool {
		for _, n := range r.Nodes {
			all[n.ID] = n
		}
		return true
	})
	delete(all, nodes.RootID)
	return all
}

func (m *mount) allHandles() map[openfile.Handle]openfile.HandleRecord {
	resume := m.ns.pause()
	defer resume()
	all := map[openfile.Handle]openfile.HandleRecord{}
	for _, h := range m.ns.Files.RecordAll().Handles {
		all[h.Handle] = h
	}
	return all
}

// The readers call the namespace directly, since the tests' kernel would order them.
func TestNextServerKnowsWhatManyThreadsDidDuringRenamesAndInvalidations(t *testing.T) {
	const readers, rounds, dirs, files = 8, 200, 4, 3
	inWorld(t, func(w *world) {
		for i := range dirs * files {
			w.fill(fmt.Sprintf("d%d/f%d", i/files, i%files))
		}
		w.fill("d0/moving")
		m := w.mount(supervised)
		var parents []*nodes.Node
		for i := range dirs {
			parents = append(parents, m.node(fmt.Sprint("d", i)))
		}
		moving, ns := m.node("d0/moving"), m.ns
		use := func(h openfile.Handle, parent *nodes.Node, name string, keep bool) error {
			info, err := ns.Lookup(m.ctx, parent, name)
			if err != nil || info.ID == 0 {
				return err
			}
			n := ns.Nodes.Get(info.ID)
			err = ns.Files.Open(m.ctx, h, n, openfile.Access{}, openfile.Nobody)
			if err != nil {
				return err
			}
			ns.Files.Route(h, nil)
			ns.Record()
			if !keep {
				err = ns.Files.Release(h)
				ns.Forget(n, 1)
			}
			return err
		}
		var all sync.WaitGroup
		for reader := range readers {
			all.Go(func() {
				for round := range rounds {
					h, parent := openfile.Handle(1<<32+reader*rounds+round), parents[rand.Intn(dirs)]
					ns.Dirs.Open(opendir.Handle(h), parent)
					err := use(h, parent, fmt.Sprint("f", rand.Intn(files+1)), round == rounds-1) // The last name is absent.
					ns.Dirs.Close(opendir.Handle(h))
					if v := ns.Nodes.View(moving); err != nil || !v.Attached {
						t.Errorf("the reader got %v, and the renamed file is %+v", err, v)
					}
				}
			})
		}
		for round := range rounds / 4 {
			w.ok(m.rename(fmt.Sprintf("d%d/moving", round%dirs), fmt.Sprintf("d%d/moving", (round+1)%dirs)))
			ns.Nodes.Changed(oneName(parents[round%dirs], "f0"))
		}
		all.Wait()
		synctest.Wait()
		ns.Record()

		heldNodes, handles := m.allNodes(), m.allHandles()
		w.want(len(heldNodes) <= 1+dirs+len(handles), "%d nodes are left for %d handles", len(heldNodes), len(handles))
		m.crash()
		w.want(maps.Equal(m.allNodes(), heldNodes), "the nodes were %+v, and are %+v", heldNodes, m.allNodes())
		w.want(maps.Equal(m.allHandles(), handles), "the handles were %+v, and are %+v", handles, m.allHandles())
	})
}

// random returns a value in which every field has been given a random value.
func random[T any](t *testing.T, source *rand.Rand) T {
	value, made := quick.Value(reflect.TypeFor[T](), source)
	if !made {
		t.Fatal("no random value could be made")
	}
	return value.Interface().(T)
}

// A field that is added to a record, and not to its Code method, fails this test.
func TestBriefRecordsKeepEveryField(t *testing.T) {
	files, err := journal.NewFiles()
	if err != nil {
		t.Fatal(err)
	}
	defer files[0].Close()
	defer files[1].Close()
	source := rand.New(rand.NewSource(1))
	for range 10 {
		node, extra, file := random[nodes.NodeRecord](t, source), random[index.Extra](t, source), random[openfile.FileRecord](t, source)
		cursor := random[opendir.Cursor](t, source)
		node.Extra, file.Draft, file.ChangedBy = &extra, nil, nil
		if len(extra.Xattrs)*len(cursor.Own)*len(cursor.Whole)*len(cursor.Names) == 0 { // An empty one is decoded as nil.
			continue
		}
		for want, got := range map[journal.Brief]journal.Brief{
			&nodes.Record{Made: 1, Nodes: []nodes.NodeRecord{node}, Absences: []nodes.AbsenceRecord{random[nodes.AbsenceRecord](t, source)}}:                      new(nodes.Record),
			&openfile.Record{Handles: []openfile.HandleRecord{random[openfile.HandleRecord](t, source)}, Files: []openfile.FileRecord{file}, Closing: []int32{1}}: new(openfile.Record),
			&cursor: new(opendir.Cursor),
		} {
			j, err := journal.Open[record](files, stateFormat)
			if err == nil {
				err = j.Rewrite(func() error { return j.AppendBrief(journal.ChangedNodes, want) })
			}
			err = errors.Join(err, j.Replay(nil, func(_ journal.Kind, c *journal.Codec) { got.Code(c) }))
			if err != nil || !reflect.DeepEqual(got, want) {
				t.Fatalf("%+v came back as %+v, with %v", want, got, err)
			}
		}
	}
}
