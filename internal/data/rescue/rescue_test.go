package rescue

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// keep rescues a file of four bytes, and returns its name and its first path.
func keep(t *testing.T, d Dir, object string) (name, source string) {
	t.Helper()
	source = filepath.Join(t.TempDir(), "spooled")
	check(t, os.WriteFile(source, []byte("text"), 0o600))
	name, err := d.Link(source, object)
	check(t, err)
	return name, source
}

func list(t *testing.T, d Dir) []File {
	t.Helper()
	files, err := d.List()
	check(t, err)
	return files
}

func TestFileIsListedWithItsRecordUntilItIsDropped(t *testing.T) {
	d := Dir(t.TempDir())
	name, source := keep(t, d, "a/b.txt")
	check(t, os.Remove(source))
	record := Record{Bucket: "data", Object: "a/b.txt", Replaces: 7, Offset: 2, StartLost: true, Time: time.Unix(9, 0).UTC(), Reason: "why"}
	check(t, d.Describe(name, record))
	want := File{Name: name, Path: d.Path(name), Size: 4, Record: record}
	if got := list(t, d); len(got) != 1 || got[0] != want || !strings.HasSuffix(name, "-b.txt") {
		t.Errorf("got %+v, want %+v", got, want)
	}
	check(t, d.Drop(name))
	_, err := os.Stat(d.recordPath(name))
	if got := list(t, d); len(got) > 0 || err == nil {
		t.Errorf("%+v is left, and of its record: %v", got, err)
	}
}

func TestAnyObjectGetsAPlainNameOfItsOwn(t *testing.T) {
	d := Dir(t.TempDir())
	objects := []string{"same", "same", "..", "-rf", "\x1b[31m $(x)", strings.Repeat("é", 500)}
	for _, object := range objects {
		name, _ := keep(t, d, object)
		check(t, d.Describe(name, Record{Object: object}))
		if strings.Map(plain, name) != name || name[0] == '-' {
			t.Errorf("%q is kept as %q", object, name)
		}
	}
	if got := list(t, d); len(got) != len(objects) {
		t.Errorf("got %+v", got)
	}
}

func TestFileWithAMissingOrDamagedRecordIsStillListed(t *testing.T) {
	d := Dir(t.TempDir())
	keep(t, d, "missing")
	name, _ := keep(t, d, "damaged")
	check(t, d.Describe(name, Record{}))
	check(t, os.WriteFile(d.recordPath(name), []byte(`{"object": "half", "offset": "x"}`), 0o600))
	got := list(t, d)
	if len(got) != 2 || got[0].Object+got[1].Object != "" || got[0].Time.IsZero() {
		t.Errorf("got %+v", got)
	}
}

func TestFileThatAMountHoldsIsListedButNotDropped(t *testing.T) {
	d := Dir(t.TempDir())
	name, source := keep(t, d, "f")
	held, err := os.Open(source)
	check(t, err)
	check(t, unix.Flock(int(held.Fd()), unix.LOCK_EX))
	err = d.Drop(name)
	if got := list(t, d); !errors.Is(err, ErrInUse) || len(got) != 1 || !got[0].InUse {
		t.Errorf("got %v, and then %+v", err, got)
	}
	check(t, held.Close())
	check(t, d.Drop(name))
}

func TestOnlyRescuedFilesCanBeNamed(t *testing.T) {
	d := Dir(t.TempDir())
	name, source := keep(t, d, "f")
	check(t, os.Symlink(source, d.Path("link")))
	check(t, os.WriteFile(d.Path("../outside"), nil, 0o600))
	for _, wrong := range []string{"", ".", "..", "missing", "link", "../outside", "./" + name} {
		err := d.Drop(wrong)
		if !errors.Is(err, ErrUnknown) {
			t.Errorf("%q: %v", wrong, err)
		}
	}
	if got := list(t, d); len(got) != 1 {
		t.Errorf("got %+v", got)
	}
}

func TestListTellsNoFilesFromAWrongDirectory(t *testing.T) {
	d := Dir(t.TempDir())
	if got := list(t, d); got == nil || len(got) > 0 {
		t.Errorf("got %#v", got)
	}
	_, err := (d + "/missing").List()
	if !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v for a missing directory", err)
	}
	keep(t, d, "f")
	check(t, os.Chmod(d.Path(""), 0o777))
	_, err = d.List()
	if err == nil {
		t.Error("a directory that is open to others passes for an empty one")
	}
}
