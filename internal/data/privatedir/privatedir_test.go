package privatedir_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/data/privatedir"
)

func open(t *testing.T, shared string) fs.FileInfo {
	t.Helper()
	dir, err := privatedir.Open(shared, "sub")
	if err != nil {
		t.Fatal(err)
	}
	info, err := dir.Stat()
	if err := errors.Join(err, dir.Close()); err != nil {
		t.Fatal(err)
	}
	return info
}

func TestOpenMakesPrivateDirectoriesOnce(t *testing.T) {
	shared := filepath.Join(t.TempDir(), "not", "yet")
	first, path := open(t, shared), privatedir.Path(shared, "sub")
	for _, dir := range []string{path, filepath.Dir(path)} {
		if info, err := os.Lstat(dir); err != nil || info.Mode() != fs.ModeDir|0o700 {
			t.Errorf("%s: got %v, %v", dir, info, err)
		}
	}
	if !os.SameFile(first, open(t, shared)) {
		t.Error("the second call opened another directory")
	}
}

func TestSharedDirectoryMayBeASymlinkAndOpenToAll(t *testing.T) {
	shared, link := t.TempDir(), filepath.Join(t.TempDir(), "link")
	if err := errors.Join(os.Chmod(shared, 0o777), os.Symlink(shared, link)); err != nil {
		t.Fatal(err)
	}
	if !os.SameFile(open(t, link), open(t, shared)) {
		t.Error("the symlink leads to another directory")
	}
}

func TestDirectoriesOpenedToTheGroupAreMadePrivateAgain(t *testing.T) {
	shared := t.TempDir()
	first, path := open(t, shared), privatedir.Path(shared, "sub")
	dirs := []string{path, filepath.Dir(path)}
	for _, dir := range dirs {
		if err := os.Chmod(dir, 0o770|fs.ModeSetgid); err != nil {
			t.Fatal(err)
		}
	}
	if !os.SameFile(first, open(t, shared)) {
		t.Error("the directory was replaced")
	}
	for _, dir := range dirs {
		if info, err := os.Lstat(dir); err != nil || info.Mode() != fs.ModeDir|0o700 {
			t.Errorf("%s: got %v, %v", dir, info, err)
		}
	}
}

func TestRefusalsNameThePathAndTheReason(t *testing.T) {
	for title, tc := range map[string]struct {
		plant  func(path, elsewhere string) error
		reason string
	}{
		"symlink": {func(path, elsewhere string) error {
			return errors.Join(os.RemoveAll(path), os.Symlink(elsewhere, path))
		}, "is a symlink"},
		"dangling symlink": {func(path, elsewhere string) error {
			return errors.Join(os.RemoveAll(path), os.Symlink(filepath.Join(elsewhere, "absent"), path))
		}, "is a symlink"},
		"file":            {func(path, _ string) error { return errors.Join(os.RemoveAll(path), os.WriteFile(path, nil, 0o700)) }, "is a symlink or a file"},
		"group and world": {func(path, _ string) error { return os.Chmod(path, 0o775) }, "has mode 0775"},
		"world":           {func(path, _ string) error { return os.Chmod(path, 0o701) }, "has mode 0701"},
		"owner":           {func(path, _ string) error { return os.Chown(path, 4321, -1) }, "belongs to user 4321"},
	} {
		for level, up := range map[string]string{"inner": ".", "outer": ".."} {
			if level == "outer" && !strings.HasPrefix(tc.reason, "has mode") {
				continue // that name counts as taken, and the home gets another
			}
			t.Run(title+"/"+level, func(t *testing.T) {
				shared, elsewhere := t.TempDir(), t.TempDir()
				open(t, shared)
				if err := os.Chmod(elsewhere, 0o770); err != nil {
					t.Fatal(err)
				}
				path := filepath.Join(privatedir.Path(shared, "sub"), up)
				if err := tc.plant(path, elsewhere); errors.Is(err, fs.ErrPermission) {
					t.Skip("giving a directory away needs root")
				} else if err != nil {
					t.Fatal(err)
				}
				if _, err := privatedir.Open(shared, "sub"); err == nil || !strings.HasPrefix(err.Error(), path+" "+tc.reason) {
					t.Errorf("got %v", err)
				}
				if made, err := os.ReadDir(elsewhere); err != nil || len(made) > 0 {
					t.Errorf("the symlink's target holds %v, %v", made, err)
				}
				if info, err := os.Stat(elsewhere); err != nil || info.Mode().Perm() != 0o770 {
					t.Errorf("the symlink's target became %v, %v", info, err)
				}
			})
		}
	}
}
