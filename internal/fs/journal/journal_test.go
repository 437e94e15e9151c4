package journal

import (
	"errors"
	"os"
	"slices"
	"testing"
)

type note struct{ Text string }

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
	ok(t, j.Rewrite(slices.Values([]*note{{text}})))
}

// replays checks what the next process would find.
func replays(t *testing.T, files Files, want ...string) {
	t.Helper()
	var got []string
	ok(t, open(t, files).Replay(func(n *note) { got = append(got, n.Text) }))
	if !slices.Equal(got, want) {
		t.Fatalf("replayed %q, want %q", got, want)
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
		ok(t, j.Append(&note{}))
		replays(t, files, text, "a", "")
		if size(t, files[1-j.current]) != 0 {
			t.Fatal("the old file still takes memory")
		}
	}
}

func TestLastRecordMayBeCutAnywhere(t *testing.T) {
	j, files := newJournal(t)
	rewrite(t, j, "whole")
	file := files[j.current]
	whole := size(t, file)
	ok(t, j.Append(&note{string(make([]byte, 300))}))
	for end := size(t, file) - 1; end >= whole; end-- {
		ok(t, file.Truncate(end))
		replays(t, files, "whole")
	}
}

func TestDeathDuringARewriteLeavesTheOldRecords(t *testing.T) {
	j, files := newJournal(t)
	rewrite(t, j, "old")
	ok(t, j.Rewrite(func(yield func(*note) bool) {
		for _, text := range []string{"new", "newer"} {
			yield(&note{text})
			replays(t, files, "old")
		}
	}))
	replays(t, files, "new", "newer")
}

func TestDeathAtTheEndOfARewriteLeavesTheNewRecords(t *testing.T) {
	j, files := newJournal(t)
	for range 2 { // so that each file is the newer once
		rewrite(t, j, "a longer, old record")
		oldFile := files[j.current]
		old := make([]byte, size(t, oldFile))
		_, err := oldFile.ReadAt(old, 0)
		ok(t, err)
		rewrite(t, j, "new")
		_, err = oldFile.WriteAt(old, 0)
		ok(t, err)
		replays(t, files, "new")
		rewrite(t, j, "x")
		replays(t, files, "x")
	}
}

func TestRecordsMayGainFields(t *testing.T) {
	j, files := newJournal(t)
	rewrite(t, j, "old")
	type newer struct {
		Added int
		Text  string
	}
	next, err := Open[newer](files, 1)
	ok(t, err)
	var got newer
	ok(t, next.Replay(func(n *newer) { got = *n }))
	if got != (newer{Text: "old"}) {
		t.Fatalf("replayed %+v", got)
	}
}

func TestAnotherFormatAndDamageAreRefused(t *testing.T) {
	j, files := newJournal(t)
	rewrite(t, j, "old")
	_, err := Open[note](files, 2)
	if err == nil {
		t.Error("another format was opened")
	}
	_, err = files[j.current].WriteAt([]byte{3, 0xff, 0xff, 0xff}, headBytes)
	ok(t, err)
	err = open(t, files).Replay(func(*note) {})
	if err == nil {
		t.Error("a damaged record passed for the end")
	}
}
