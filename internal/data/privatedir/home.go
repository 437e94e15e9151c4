package privatedir

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// substitutes holds the last substitute found in each shared directory, which may be too large to list at each use.
var substitutes sync.Map

// usualHome is where the user's home lies unless someone else took that name first.
func usualHome(shared string) string {
	return filepath.Join(shared, fmt.Sprintf("cistern-%d", os.Geteuid()))
}

// newSubstitute returns a name for a home that nobody can take in advance.
func newSubstitute(shared string) string { return usualHome(shared) + "." + rand.Text() }

// findHome goes by ownership, which other users cannot forge. A substitute stays the home when the usual name is free again.
func findHome(shared string) (home string, found bool) {
	usual := usualHome(shared)
	if isOwnDir(usual) {
		return usual, true
	}
	if last, ok := substitutes.Load(usual); ok && isOwnDir(last.(string)) {
		return last.(string), true
	}
	candidates, _ := startingWith(usual + ".")
	for _, path := range candidates {
		if isOwnDir(path) {
			substitutes.Store(usual, path)
			return path, true
		}
	}
	return "", false
}

func isOwnDir(path string) bool {
	var st unix.Stat_t
	return unix.Lstat(path, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFDIR && int(st.Uid) == os.Geteuid()
}

// startingWith returns, in order, the paths in prefix's directory that start with prefix.
func startingWith(prefix string) (paths []string, err error) {
	dir := filepath.Dir(prefix)
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), filepath.Base(prefix)) {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	return paths, err
}

// ensureHome gives all of a user's processes the same home, however many start at once.
func ensureHome(shared string) (string, error) {
	// This comes first, since even a mkdir that fails waits for a frozen disk.
	if home, found := findHome(shared); found {
		return home, nil
	}
	home := usualHome(shared)
	unlock, err := lock(home)
	if err != nil {
		return "", err
	}
	defer unlock()
	if made, found := findHome(shared); found {
		return made, nil
	}
	err = os.Mkdir(home, 0o700)
	switch {
	case !errors.Is(err, fs.ErrExist):
		return home, err
	case isOwnDir(home): // the lock does not hold on every file system
		return home, nil
	}
	_, err = os.ReadDir(shared)
	if err != nil {
		return "", fmt.Errorf("%s is taken, and a directory of another name could not be found again: %w", home, err)
	}
	home = newSubstitute(shared)
	return home, os.Mkdir(home, 0o700)
}
