package main

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// profileSpan is longer than most of Cistern's steps. The idle time after a step adds nothing to a profile.
const profileSpan = "?seconds=8"

var words = regexp.MustCompile(`[a-z0-9]+`)

// fileName turns the name of a row into a file name that needs no quoting in a shell.
func fileName(row string) string {
	return strings.Join(words.FindAllString(strings.ToLower(row), -1), "-")
}

// writeProfiles starts to profile a mount, and returns a function that waits for the files.
func writeProfiles(m *mounttest.Process, prefix string) (wait func() error) {
	var writing errgroup.Group
	for _, name := range []string{"profile", "mutex", "allocs"} {
		writing.Go(func() error {
			body, err := m.Control().Profile(context.Background(), name+profileSpan)
			if err != nil {
				return err
			}
			defer body.Close()
			data, err := io.ReadAll(body)
			if err != nil {
				return err
			}
			_ = os.MkdirAll(filepath.Dir(prefix), 0o755)
			return os.WriteFile(prefix+"."+name, data, 0o644)
		})
	}
	return writing.Wait
}
