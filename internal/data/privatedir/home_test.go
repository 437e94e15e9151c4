package privatedir_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/privatedir"
)

func usualHome(shared string) string {
	return filepath.Join(shared, fmt.Sprint("cistern-", os.Geteuid()))
}

func planted(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, fs.ErrPermission) {
		t.Skip("giving a file away needs root")
	} else if err != nil {
		t.Fatal(err)
	}
}

func TestHomeWhoseNameIsTakenGetsAnother(t *testing.T) {
	for title, plant := range map[string]func(path, elsewhere string) error{
		"symlink": func(path, elsewhere string) error { return os.Symlink(elsewhere, path) },
		"file":    func(path, _ string) error { return os.WriteFile(path, nil, 0o700) },
		"pipe":    func(path, _ string) error { return unix.Mkfifo(path, 0o600) },
		"directory": func(path, _ string) error {
			return errors.Join(os.Mkdir(path, 0o700), os.Chown(path, 4321, -1))
		},
	} {
		t.Run(title, func(t *testing.T) {
			shared, elsewhere := t.TempDir(), t.TempDir()
			usual := usualHome(shared)
			taken := []string{usual, usual + ".0", usual + "-lock.0"}
			for _, path := range taken {
				planted(t, plant(path, elsewhere))
			}
			if path := privatedir.Path(shared, "sub"); slices.Contains(taken, filepath.Dir(path)) {
				t.Errorf("the path is %s", path)
			}
			first, path := open(t, shared), privatedir.Path(shared, "sub")
			if info, err := os.Stat(path); err != nil || !os.SameFile(first, info) || slices.Contains(taken, filepath.Dir(path)) {
				t.Errorf("%s: got %v, %v", path, info, err)
			}
			if made, err := os.ReadDir(elsewhere); err != nil || len(made) > 0 {
				t.Errorf("the symlink's target holds %v, %v", made, err)
			}
			// Another spelling is searched anew, as it is by a later process.
			link := filepath.Join(elsewhere, "link")
			planted(t, errors.Join(os.Remove(usual), os.Symlink(shared, link)))
			if !os.SameFile(first, open(t, link)) {
				t.Error("the home changed when its usual name became free")
			}
		})
	}
}

func TestPathCannotBeForeseenWhereOthersMayWrite(t *testing.T) {
	shared := t.TempDir()
	planted(t, os.Chmod(shared, 0o777|fs.ModeSticky))
	if path := privatedir.Path(shared, "sub"); strings.HasPrefix(path, usualHome(shared)+"/") {
		t.Errorf("got %s", path)
	}
	open(t, shared)
	if path := privatedir.Path(shared, "sub"); path != usualHome(shared)+"/sub" {
		t.Errorf("got %s", path)
	}
}

func TestSimultaneousStartsAgreeOnOneHome(t *testing.T) {
	for range 30 {
		shared := t.TempDir()
		planted(t, os.WriteFile(usualHome(shared), nil, 0o600))
		var starts sync.WaitGroup
		for range 8 {
			starts.Go(func() {
				dir, err := privatedir.Open(shared, "sub")
				if err := errors.Join(err, dir.Close()); err != nil {
					t.Error(err)
				}
			})
		}
		starts.Wait()
		if entries, err := os.ReadDir(shared); err != nil || len(entries) != 2 {
			t.Fatalf("got %v, %v", entries, err)
		}
	}
}
