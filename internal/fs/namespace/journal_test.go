package namespace

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
	"github.com/cistern-fs/cistern/internal/fs/openfile"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// kill keeps the server from recording anything more.
func (m *mount) kill() {
	synctest.Wait()
	j := m.ns.opts.Journal
	j.mu.Lock()
	defer j.mu.Unlock()
	m.ns.closeJournal()
}

func (m *mount) crash() {
	m.kill()
	m.startServer()
}

func (m *mount) upgrade() {
	m.ok(errOf(m.ns.Files.PrepareHandover()))
	m.ns.HandOver()
	m.startServer()
}

// currentJournal returns the file that is in use, and its content.
func (m *mount) currentJournal() (current *os.File, content []byte) {
	for _, file := range m.journal {
		info, err := file.Stat()
		m.ok(err)
		if info.Size() > 0 {
			current, content = file, make([]byte, info.Size())
		}
	}
	m.ok(errOf(current.ReadAt(content, 0)))
	return current, content
}

// rewriteJournal makes the next record rewrite the journal.
func (m *mount) rewriteJournal() {
	synctest.Wait()
	before, _ := m.currentJournal()
	m.ns.opts.Journal.broken = true
	m.ns.Nodes.SetDirTime(m.node(""), 1)
	m.ns.Record()
	after, _ := m.currentJournal()
	m.want(after != before, "the journal was not rewritten")
}

// cutLastRecord is the death of a server that has taken a record's place and not filled it. The kernel never gets its reply.
func (m *mount) cutLastRecord() {
	synctest.Wait()
	file, before := m.currentJournal()
	m.ns.Nodes.SetDirTime(m.ns.Nodes.Get(nodes.RootID), 1)
	m.ns.Record()
	m.kill()
	_, after := m.currentJournal()
	m.want(!bytes.Equal(after, before), "no record was added")
	m.ok(errOf(file.WriteAt(before, 0)))
}

var (
	deaths = map[string]func(m *mount){
		"a death":                 (*mount).crash,
		"two deaths":              func(m *mount) { m.crash(); m.crash() },
		"a death after a rewrite": func(m *mount) { m.rewriteJournal(); m.crash() },
		"a death in a record":     func(m *mount) { m.cutLastRecord(); m.startServer() },
	}
	upgrades = map[string]func(m *mount){
		"an upgrade":                 (*mount).upgrade,
		"two upgrades":               func(m *mount) { m.upgrade(); m.upgrade() },
		"an upgrade after a rewrite": func(m *mount) { m.rewriteJournal(); m.upgrade() },
	}
)

// across runs a test for each way of getting a new server.
func across(t *testing.T, test func(m *mount, restart func()), ways ...map[string]func(*mount)) {
	for _, group := range ways {
		for name, restart := range group {
			inSubWorld(t, name, func(w *world) {
				m := w.mount(supervised)
				test(m, func() { restart(m) })
			})
		}
	}
}

func TestNextServerKnowsEveryNodeWithoutARequest(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		m.fill("d/sub/f", "from/g", "forgotten")
		forgotten := m.stat("forgotten").ID
		m.forget(forgotten)
		m.stat("from/g")
		m.ok(m.rename("from", "to"))
		m.ok(m.symlink("link", "d"))
		m.ok(m.writeFile("written", overwrite, "x"))
		before := map[string]nodes.Info{}
		for _, name := range []string{"d", "d/sub", "d/sub/f", "to", "to/g", "link", "written"} {
			before[name] = m.stat(name)
		}
		m.bucket.Take()
		restart()
		for name, old := range before {
			now := m.stat(name)
			m.want(now.ID == old.ID && now.Attr == old.Attr, "%s was %+v, and is %+v", name, old, now)
		}
		requests := m.bucket.Take()
		m.want(len(requests) == 0, "it cost %v", requests)
		m.want(m.ns.Nodes.Get(forgotten) == nil, "a forgotten node is back")
		m.reads("to/g", "from/g")
		m.dropCaches()
		count, _ := m.ns.Nodes.Usage()
		m.want(count == 1, "%d nodes are left when the kernel holds only the root", count)
	}, deaths, upgrades)
}

func TestNextServerReusesNoNodeID(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		seen := map[nodes.ID]bool{}
		for i := range 9 {
			m.fill(fmt.Sprint(i))
			id := m.stat(fmt.Sprint(i)).ID
			m.want(!seen[id], "the ID %#x came twice", id)
			seen[id] = true
			m.dropCaches()
			m.ns.Record()
			if i%3 == 2 {
				restart()
			}
		}
	}, deaths, upgrades)
}

func TestNextServerKnowsEveryHandle(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		m.fill("read", "unlinked", "closed", "passed")
		reader, unlinked, closed, passed := m.open("read", os.O_RDONLY), m.open("unlinked", os.O_RDONLY), m.open("closed", os.O_RDONLY), m.open("passed", os.O_RDONLY)
		backing := passed.passThrough()
		m.ok(closed.close())
		m.ok(m.remove("unlinked"))
		log := m.open("log", appending)
		m.ok(log.append("one "))
		m.ok(log.sync())
		restart()

		access, opener := m.ns.Files.Describe(log.handle)
		m.want(access == openfile.Access{Write: true, Append: true} && opener == log.process(), "the writer is %+v of %d", access, opener)
		m.want(m.ns.Files.IsOpen(reader.node()) && !m.ns.Files.IsOpen(closed.node()), "the wrong files are open")
		m.readsOpen(reader, "read")
		m.readsOpen(unlinked, "unlinked")
		m.ok(log.append("two"))
		for _, f := range []*file{log, reader, unlinked, passed} {
			m.ok(f.close())
		}
		m.holds("log", "one two")
		m.holdsOnly("closed", "log", "passed", "read")
		m.want(slices.Equal(m.closedBackings, []int32{backing}), "closed the cache files %v", m.closedBackings)
	}, deaths, upgrades)
}

func TestListingGoesOnFromItsCursorThoughEarlierNamesHaveChanged(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		m.fill("d/b", "d/c", "d/d", "d/e", "d/f")
		d, err := m.openDir("d")
		m.ok(err)
		m.ok(errOf(d.read(3)))
		m.bucket.Remove("d/b")
		m.bucket.Remove("d/d")
		restart()
		rest, err := d.readRest()
		m.want(err == nil && slices.Equal(rest, []string{"e", "f"}), "the rest is %q, with %v", rest, err)
	}, deaths, upgrades)
}

func TestNextServerHasTheKernelDropAbsentNames(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		m.lacks("f")
		m.lacks("f")
		restart()
		m.want(m.told(notify.Notice{Kind: notify.FileName, Node: uint64(nodes.RootID), Name: "f"}), "the kernel keeps a name that nobody can invalidate")
	}, deaths, upgrades)
}

func TestWriterWhoseChangesDiedGetsErrLost(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		m.put("old", "old")
		m.put("synced", "")
		synced := m.create("synced", "safe")
		m.ok(synced.sync())
		m.ok(synced.append(" unsafe"))
		files := []*file{m.create("new", "x"), m.create("old", "x"), synced}
		restart()
		for _, f := range files {
			m.fails(f.writeAt("y", 1), openfile.ErrLost)
			m.fails(f.sync(), openfile.ErrLost)
			m.fails(f.close(), openfile.ErrLost)
		}
		m.holdsOnly("old", "synced")
		m.reads("old", "old")
		m.reads("synced", "safe")
		m.lacks("new")
	}, deaths)
}

func TestUpgradeTakesDraftsOver(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		m.put("log", "zero ")
		created, appended, unlinked := m.create("new", "one "), m.open("log", appending), m.create("unlinked", "one ")
		m.ok(appended.append("one "))
		m.ok(m.remove("unlinked"))
		untouched := m.create("untouched", "one")
		restart()
		m.holdsOnly("log")
		m.lists("", "log", "new", "untouched")
		for _, f := range []*file{created, appended, unlinked} {
			m.ok(f.append("two"))
		}
		m.readsOpen(unlinked, "one two")
		// Its close commits it, although it has not written to this server.
		m.ok(m.ns.Files.Flush(untouched.node(), untouched.process(), func() bool { return false }))
		m.holds("untouched", "one")
		for _, f := range []*file{created, appended, unlinked, untouched} {
			m.ok(f.close())
		}
		m.holds("new", "one two")
		m.holds("log", "zero one two")
		m.holdsOnly("log", "new", "untouched")
	}, upgrades)
}

func TestDraftThatWasTakenOverIsLostInALaterDeath(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.mount(supervised)
		f := m.create("f", "one")
		m.upgrade()
		w.ok(f.append("two"))
		m.crash()
		w.fails(f.close(), openfile.ErrLost)
		w.holdsOnly()
	})
}

func TestUpgradeKeepsEmptiedDirectoriesAndInodeNumbers(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		m.fill("d/f")
		m.ok(m.rename("d/f", "g"))
		ino := m.stat("g").Ino
		m.dropCaches()
		restart()
		time.Sleep(2 * ttl)
		m.lists("d")
		m.want(m.stat("g").Ino == ino, "the inode number has changed")
	}, upgrades)
}

func TestNextServerAttachesTheBucketsOfADynamicMountWithoutARequest(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("f")
		m := w.mount(supervised, func(s *settings) { s.Bucket = "" })
		f := m.open("data/f", os.O_RDONLY)
		m.ns.NoteNoOpen()
		w.bucket.Take()
		m.crash()
		m.lists("", "data")
		w.want(len(w.bucket.Take()) == 0, "the bucket was asked")
		w.want(m.ns.NoOpen(), "it is forgotten that the kernel sends no opens")
		m.readsOpen(f, "f")
	})
}

// A lookup that follows a lost race keeps its file open by a handle that the kernel does not hold.
func TestNextServerHonoursAndThenRemovesACopyThatOnlyALookupKept(t *testing.T) {
	across(t, func(m *mount, restart func()) {
		m.put("f", "old")
		replace := func(data string) {
			m.ok(m.writeFile("tmp", overwrite, data))
			m.ok(m.rename("tmp", "f"))
		}
		lost := m.node("f")
		replace("new")
		m.fails(m.ns.Files.Open(m.ctx, 1000, lost, openfile.Access{}, 1), nodes.ErrStale)
		info, err := m.ns.Lookup(m.ctx, m.node(""), "f")
		m.ok(err)
		replace("newer")
		time.Sleep(time.Second)
		restart()
		// The earlier server's timer outlives it here, and must not do the work.
		m.always(buckettest.Delete, buckettest.Fate{Err: bucket.ErrUnavailable})
		time.Sleep(1500 * time.Millisecond)
		m.bucket.SetRule(nil)

		f := &file{kernel: m.kernel, id: info.ID, handle: 1001}
		m.ok(m.ns.Files.Open(m.ctx, f.handle, f.node(), openfile.Access{}, 1))
		m.readsOpen(f, "new")
		m.ok(f.close())
		time.Sleep(time.Minute)
		m.holdsOnly("f")
	}, deaths, upgrades)
}
