package csi

import (
	"archive/tar"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// fakeGo writes a program that names its architecture, since two real builds take minutes.
const fakeGo = `#!/bin/sh
while [ "$1" != -o ]; do shift; done
mkdir -p "$2" && echo "built for $GOARCH" >"$2/cistern"
`

func TestImageHasBothArchitectures(t *testing.T) {
	if _, err := os.Stat("/etc/ssl/certs/ca-certificates.crt"); err != nil {
		t.Skip(err)
	}
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "go"), []byte(fakeGo), 0o700))
	build := exec.CommandContext(t.Context(), "../../packaging/image", "localhost/cistern:test", filepath.Join(dir, "image.tar"))
	build.Env, build.Stderr = append(os.Environ(), "PATH="+dir+":"+os.Getenv("PATH")), t.Output()
	must(t, build.Run())
	archive, err := os.Open(filepath.Join(dir, "image.tar"))
	must(t, err)
	defer archive.Close()
	blobs, entries := map[string][]byte{}, tar.NewReader(archive)
	for header, err := entries.Next(); err == nil; header, err = entries.Next() {
		blobs[strings.Replace(header.Name, "blobs/sha256/", "sha256:", 1)], _ = io.ReadAll(entries)
	}

	type descriptor struct {
		Digest   string
		Platform struct{ Architecture string }
	}
	read := func(name string) (document struct{ Manifests, Layers []descriptor }) {
		must(t, json.Unmarshal(blobs[name], &document))
		return document
	}
	var found []string
	for _, m := range read(read("index.json").Manifests[0].Digest).Manifests {
		if strings.Contains(string(blobs[read(m.Digest).Layers[0].Digest]), "built for "+m.Platform.Architecture) {
			found = append(found, m.Platform.Architecture)
		}
	}
	if !slices.Equal(found, []string{"amd64", "arm64"}) {
		t.Errorf("the image has programs for %q", found)
	}
}
