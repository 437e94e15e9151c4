package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestRescueStoresWhatAMountCouldNot(t *testing.T) {
	w := newWorld(t)
	const odd = "new \x1b[31m"
	start := w.bucket.PutSynthetic("log", 3*mib).Bytes()
	m := w.mount()
	files := []*os.File{m.open("log", os.O_WRONLY|os.O_APPEND)}
	w.append(files[0], []byte("last line"))
	for _, name := range []string{odd, "contested", "redirected", "unwanted"} {
		files = append(files, m.create(name, []byte("ours")))
	}
	w.every(1, gcssim.Write, gcssim.Forbidden)
	for _, file := range files {
		w.fails(file.Sync(), syscall.EACCES)
	}

	var kept []rescue.File
	w.ok(json.Unmarshal(w.run(w.command("rescue list --json")), &kept))
	names := map[string]string{}
	for _, f := range kept {
		names[f.Object] = f.Name
	}
	w.want(len(names) == len(files), "kept %+v", kept)
	w.refuses(w.command("rescue upload", w.connection(), names["log"]), "still has this file open")
	w.refuses(w.command("rescue drop", names["log"]), "still has this file open")
	for _, file := range files {
		w.fails(file.Close(), syscall.EACCES)
	}
	m.unmount()
	table := string(w.run(w.command("rescue list --temp-dir", w.dir)))
	w.want(strings.Contains(table, "gs://data/log") && !strings.Contains(table, "\x1b"), "got\n%q", table)
	w.refuses(w.command("rescue upload", w.connection(), names[odd]), "permission denied")

	w.server.SetFaults(nil)
	w.bucket.Put("contested", []byte("theirs"))
	w.run(w.command("rescue drop", names["unwanted"]))
	w.refuses(w.command("rescue upload --to gs://data", w.connection(), names["redirected"]), "gs://BUCKET/NAME")
	w.run(w.command("rescue upload --to gs://data/elsewhere", w.connection(), names["redirected"]))
	w.refuses(w.command("rescue upload --all", w.connection()), "gs://data/contested", "--overwrite")
	w.stored("log", slices.Concat(start, []byte("last line")))
	w.stored("contested", []byte("theirs"))
	w.run(w.command("rescue upload --overwrite", w.connection(), names["contested"]))
	for _, name := range []string{odd, "contested", "elsewhere"} {
		w.stored(name, []byte("ours"))
	}
	w.holdsOnly("contested", "elsewhere", "log", odd)
	w.want(len(w.spooled("rescued")) == 0, "a copy of what was stored is still kept")
}

func TestCrashLeavesUnsentChangesToBeRescued(t *testing.T) {
	w := newWorld(t)
	m := w.mount(supervised)
	m.create("draft", []byte("half of it"))
	m.create("scratch", []byte("unwanted"))
	m.ok(m.create("log", []byte("stored")).Sync())
	m.ok(os.Rename(m.Path("draft"), m.Path("renamed")))
	m.ok(os.Remove(m.Path("scratch")))
	m.killServer()

	var kept []rescue.File
	w.eventually("the dead server's file is listed", func() bool {
		w.ok(json.Unmarshal(w.run(w.command("rescue list --json")), &kept))
		return len(kept) > 0
	})
	w.want(len(kept) == 1 && kept[0].Bucket == "data" && kept[0].Object == "renamed" && kept[0].Incomplete, "kept %+v", kept)
	w.refuses(w.command("rescue upload --all", w.connection()), "may be incomplete")
	w.holdsOnly("log")
	w.run(w.command("rescue upload", w.connection(), kept[0].Name))
	w.stored("renamed", []byte("half of it"))
}

func TestRescuedFilesHoldBackNewWritesUntilTheyAreDropped(t *testing.T) {
	w := newWorld(t)
	m := w.mount("--write-spool-max-size-mb=3")
	refused := m.create("contested", noise(1, 2*mib))
	w.bucket.Put("contested", []byte("theirs"))
	w.fails(refused.Close(), syscall.ESTALE)
	w.eventually("the spool file is removed", func() bool { return len(w.spooled("spool")) == 0 })

	w.fails(os.WriteFile(m.Path("next"), noise(2, 2*mib), 0o644), syscall.ENOSPC)
	w.want(strings.Contains(m.Log(), "rescued files take 2.0 MiB"), "the log does not name the cause")
	w.run(w.command("rescue drop", filepath.Base(w.spooled("rescued")[0])))
	m.write("last", noise(2, 2*mib))
}
