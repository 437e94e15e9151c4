package main

import (
	"context"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// profileSpan outlasts most of Cistern's steps. Its idle end adds nothing to a profile.
const profileSpan = "?seconds=8"

// saveProfiles starts to profile a mount, and returns a function that waits for the files.
func saveProfiles(m *mounttest.Process, prefix string) (wait func() error) {
	var saving errgroup.Group
	for _, name := range []string{"profile", "mutex", "allocs"} {
		saving.Go(func() error {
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
	return saving.Wait
}
