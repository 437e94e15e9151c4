package journal

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
)

// note serves as a full record and as a brief one.
type note struct{ Text string }

func (n *note) Code(c *Codec) { String(c, &n.Text) }

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, files Files) *Journal[note] {
	t.Helper()
	j, err := Open[note](files, 1)
	ok(t, err)
	return j
}

func newJournal(t *testing.T) (*Journal[note], Files) {
	t.Helper()
	files, err := NewFiles()
	ok(t, err)
	t.Cleanup(func() { ok(t, errors.Join(files[0].Close(), files[1].Close())) })
	return open(t, files), files
}

func rewrite(t *testing.T, j *Journal[note], text string) {
	t.Helper()
	ok(t, j.Rewrite(func() error { return j.Append(&note{text}) }))
}

func add(t *testing.T, j *Journal[note], text string) {
	t.Helper()
	added := j.Add(ChangedNodes, &note{text})
	if !added {
		t.Errorf("%.20q was refused", text)
	}
}

// replay returns what the next process would find.
func replay(t *testing.T, files Files) (texts []string, err error) {
	t.Helper()
	apply := func(n *note) { texts = append(texts, n.Text) }
	err = open(t, files).Replay(apply, func(_ Kind, c *Codec) {
		var n note
		n.Code(c)
		apply(&n)
	})
	return texts, err
}

func replays(t *testing.T, files Files, want ...string) {
	t.Helper()
	got, err := replay(t, files)
	if err != nil || !slices.Equal(got, want) {
		t.Fatalf("replayed %.20q with %v, want %.20q", got, err, want)
	}
}

func size(t *testing.T, file *os.File) int64 {
	t.Helper()
	info, err := file.Stat()
	ok(t, err)
	return info.Size()
}

func TestNextProcessReplaysTheLastRewriteAndWhatFollowed(t *testing.T) {
	_, files := newJournal(t)
	replays(t, files)
	for _, text := range []string{"first", "second", "third"} {
		j := open(t, files)
		rewrite(t, j, text)
		ok(t, j.Append(&note{"a"}))
		add(t, j, "b")
		ok(t, j.Append(&note{}))
		replays(t, files, text, "a", "b", "")
		if size(t, files[1-j.current]) != 0 {
			t.Fatal("the old file still takes memory")
		}
	}
}

func TestWriterThatDiesAnywhereHidesNoLaterRecord(t *testing.T) {
	j, files := newJournal(t)
	rewrite(t, j, "before")
	start := j.end.Load()
	add(t, j, strings.Repeat("\x02", 20)) // Its bytes would pass for a whole frame's word.
	frame := j.mapped[start:j.end.Load()]
	add(t, j, "after")
	binary.NativeEndian.PutUint64(frame, binary.NativeEndian.Uint64(frame)&^stateMask|begun)
	for copied := len(frame); copied >= wordBytes; copied-- {
		clear(frame[copied:])
		replays(t, files, "before", "after")
	}
	clear(frame)
	replays(t, files, "before", "after")
}

func TestBriefRecordsOfManyWritersKeepEachOnesOrder(t *testing.T) {
	const writers, each = 8, 500
	j, files := newJournal(t)
	ok(t, j.Rewrite(func() error { return nil }))
	var all sync.WaitGroup
	for writer := range writers {
		all.Go(func() {
			for i := range each {
				add(t, j, fmt.Sprint(writer, i))
			}
		})
	}
	all.Wait()
	texts, err := replay(t, files)
	ok(t, err)
	var next [writers]int
	for _, text := range texts {
		writer := text[0] - '0'
		if want := fmt.Sprint(writer, next[writer]); text != want {
			t.Fatalf("found %q in place of %q", text, want)
		}
		next[writer]++
	}
	if len(texts) != writers*each {
		t.Errorf("replayed %d records", len(texts))
	}
}

func TestBriefRecordIsRefusedUntilItCanFollowAllEarlierChanges(t *testing.T) {
	j, files := newJournal(t)
	refused := func(when, text string) {
		t.Helper()
		added := j.Add(ChangedNodes, &note{text})
		if added {
			t.Errorf("a record was added %s", when)
		}
	}
	refused("before the first rewrite", "")
	rewrite(t, j, "first")
	j.Defer()
	refused("after a deferred change", "")
	j.CaughtUp()
	add(t, j, "second")
	large := strings.Repeat("x", 2*spareBytes)
	refused("without room", large)
	if !j.NeedsRewrite() {
		t.Error("a full journal needs no rewrite")
	}
	ok(t, j.AppendBrief(ChangedNodes, &note{large}))
	replays(t, files, "first", "second", large)

	err := j.Rewrite(func() error { return os.ErrInvalid })
	if !errors.Is(err, os.ErrInvalid) || !j.NeedsRewrite() {
		t.Errorf("a failed rewrite gave %v", err)
	}
	refused("after a failed rewrite", "")
	replays(t, files, "first", "second", large)
}

func TestDeathDuringARewriteLeavesTheOldRecords(t *testing.T) {
	j, files := newJournal(t)
	rewrite(t, j, "old")
	ok(t, j.Rewrite(func() error {
		for _, text := range []string{"new", "newer"} {
			ok(t, j.Append(&note{text}))
			replays(t, files, "old")
		}
		return nil
	}))
	replays(t, files, "new", "newer")
}

func TestDeathAtTheEndOfARewriteLeavesTheNewRecords(t *testing.T) {
	j, files := newJournal(t)
	for range 2 { // so that each file is the newer once
		rewrite(t, j, "a longer, old record")
		oldFile, old := files[j.current], slices.Clone(j.mapped)
		rewrite(t, j, "new")
		_, err := oldFile.WriteAt(old, 0)
		ok(t, err)
		replays(t, files, "new")
		rewrite(t, j, "x")
		replays(t, files, "x")
	}
}

func TestFullRecordsMayGainFields(t *testing.T) {
	j, files := newJournal(t)
	rewrite(t, j, "old")
	type newer struct {
		Added int
		Text  string
	}
	next, err := Open[newer](files, 1)
	ok(t, err)
	var got newer
	ok(t, next.Replay(func(n *newer) { got = *n }, nil))
	if got != (newer{Text: "old"}) {
		t.Fatalf("replayed %+v", got)
	}
}

func TestAnotherFormatIsRefused(t *testing.T) {
	j, files := newJournal(t)
	rewrite(t, j, "old")
	_, err := Open[note](files, 2)
	if err == nil {
		t.Error("another format was opened")
	}
}

func TestDamageIsRefused(t *testing.T) {
	for name, place := range map[string]func(briefStart int64) int64{
		"a frame's word": func(int64) int64 { return headBytes },
		"a full record":  func(int64) int64 { return headBytes + wordBytes },
		"a brief record": func(briefStart int64) int64 { return briefStart + wordBytes },
	} {
		j, files := newJournal(t)
		rewrite(t, j, "old")
		briefStart := j.end.Load()
		add(t, j, "brief")
		copy(j.mapped[place(briefStart):], []byte{3, 0xff, 0xff, 0xff})
		_, err := replay(t, files)
		if err == nil {
			t.Errorf("damage to %s was not noticed", name)
		}
	}
}

// mixed has a field of each type that a Codec takes.
type mixed struct {
	Number int64
	Flag   bool
	Names  []string
	Note   *note
	Labels map[string]string
}

func (m *mixed) Code(c *Codec) {
	Int(c, &m.Number)
	Bool(c, &m.Flag)
	Slice(c, &m.Names, String)
	Optional(c, &m.Note, func(c *Codec, n *note) { n.Code(c) })
	StringMap(c, &m.Labels)
}

func TestCodecDecodesWhatItEncodedAndNoPartOfIt(t *testing.T) {
	for _, want := range []mixed{{}, {-1, true, []string{"", "a"}, &note{"b"}, map[string]string{"c": "d", "e": ""}}} {
		data := encode(&want).data
		for length := range len(data) + 1 {
			var got mixed
			c := &Codec{data: data[:length], decoding: true}
			got.Code(c)
			if decoded := c.finish() == nil && reflect.DeepEqual(got, want); decoded != (length == len(data)) {
				t.Errorf("%d of %d bytes gave %+v with %v", length, len(data), got, c.finish())
			}
		}
	}
}
