package logging

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func logTo(path string, lines ...string) error {
	log, file, err := New(Options{File: path, MaxSizeMB: 1}, nil)
	if err != nil {
		return err
	}
	for _, line := range lines {
		log.Info(line)
	}
	return file.Close()
}

func wantMode(t *testing.T, path string, want fs.FileMode) {
	t.Helper()
	info, err := os.Stat(path)
	if err != nil {
		t.Fatal(err)
	}
	if info.Mode() != want {
		t.Errorf("%s has mode %v, want %v", path, info.Mode(), want)
	}
}

func TestNewAndRotatedFilesArePrivate(t *testing.T) {
	dir, long := t.TempDir(), strings.Repeat("x", 600<<10)
	err := logTo(filepath.Join(dir, "a.log"), long, long)
	paths, _ := filepath.Glob(filepath.Join(dir, "*"))
	if err != nil || len(paths) != 2 {
		t.Fatalf("got %q, %v", paths, err)
	}
	for _, path := range paths {
		wantMode(t, path, 0o600)
	}
}

func TestExistingFilesAreClosedOnlyIfOpenToEveryone(t *testing.T) {
	dir := t.TempDir()
	files := map[string]struct{ before, after fs.FileMode }{
		"a.log":                            {0o644, 0o600},
		"a-2026-01-02T03-04-05.678.log":    {0o644, 0o600},
		"a-2026-01-01T03-04-05.678.log.gz": {0o644, 0o600},
		"a-b.log":                          {0o644, 0o644},
		"collected.log":                    {0o640, 0o640},
	}
	for name, mode := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Chmod(path, mode.before)); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(logTo(filepath.Join(dir, "a.log")), logTo(filepath.Join(dir, "collected.log"))); err != nil {
		t.Fatal(err)
	}
	for name, mode := range files {
		wantMode(t, filepath.Join(dir, name), mode.after)
	}
}

func TestAnotherUsersFileIsRefusedOnlyInAPublicDirectory(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("giving a file away needs root")
	}
	dir := t.TempDir()
	file, link := filepath.Join(dir, "file"), filepath.Join(dir, "link")
	err := errors.Join(os.WriteFile(file, nil, 0o600), os.Chown(file, 4321, -1), os.Symlink("target", link), os.Lchown(link, 4321, -1))
	if err := errors.Join(err, logTo(file), os.Chmod(dir, 0o777|fs.ModeSticky)); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{file, link} {
		if err := logTo(path); err == nil || !strings.Contains(err.Error(), "belongs to user 4321") {
			t.Errorf("%s: got %v", path, err)
		}
	}
}
