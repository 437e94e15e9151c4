package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"unicode"
)

func TestAnotherUserCannotBlockAMountByTakingItsDirectory(t *testing.T) {
	t.Parallel()
	needRoot(t)
	for _, script := range []string{`ln -s "$1/target" cistern-0`, `mkdir -m 777 cistern-0`, `touch cistern-0`} {
		w := makeWorld(t, false)
		o := w.bucket.Put("f", []byte("content"))
		w.shell(`cd "$1"; mkdir -m 1777 open; mkdir -m 700 target`, w.dir)
		w.user = nobody
		w.shell(`cd "$1/open"; `+script, w.dir)
		w.user = nil
		flags := "--cache-dir=" + w.path("open") + " --temp-dir=" + w.path("open")
		m := w.mount(flags)
		m.reads(o)
		m.awaitCached(o)
		w.ok(os.WriteFile(m.Path("g"), []byte("written"), 0o644))
		w.stored("g", []byte("written"))
		m.unmount()
		w.run(w.command("rescue list --temp-dir", w.path("open")))
		w.run(w.command("cache verify", w.path("open")))
		w.want(len(value(os.ReadDir(w.path("target")))) == 0, "a symlink was followed")
		w.ok(os.Remove(w.path("open/cistern-0"))) // which fails if anything was put there

		w.mount(flags).reads(o)
		w.want(w.server.Take().Reads == 0, "the cache was lost when its usual name became free")
	}
}

func TestCommandsPrintNamesAsText(t *testing.T) {
	const name = "a\x1b\x7f\u009b\u202e"
	w := newWorld(t)
	w.bucket.Put(name+"/f", []byte("content"))
	m, snapshot := w.mount(w.cached), w.path("snapshot")
	w.run(w.command("warm --pin", m.Dir))
	w.run(w.command("snapshot create", w.connection(), "gs://data/"+name, snapshot))
	w.want(value(os.Stat(snapshot)).Mode() == 0o600, "others may read the snapshot")
	isControl := func(r rune) bool { return r != '\n' && unicode.In(r, unicode.Cc, unicode.Bidi_Control) }
	for _, command := range []string{"status " + m.Path(name), "pins " + m.Dir, "snapshot info " + snapshot, "snapshot ls " + snapshot} {
		text, encoded := w.run(w.command(command)), w.run(w.command(command, "--json"))
		w.want(!strings.ContainsFunc(string(text)+string(encoded), isControl), "%s printed %q and %q", command, text, encoded)
		w.want(json.Valid(encoded), "%s printed %q", command, encoded)
		w.says(encoded, `a\u001b\u007f\u009b\u202e`)
	}
}

func TestMetricsPortNamesDirectoriesAndCommandsOnlyIfAsked(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("secret/f", 8*mib)
	for flag, shown := range map[string]bool{"": false, "--prometheus-show-names": true} {
		m, get := w.serveMetrics(flag)
		m.reads(o)
		w.eventually("a wait is counted", func() bool { return len(m.status().Waits.Directories) > 0 })
		page := get("/metrics")
		w.says([]byte(page), "cistern_wait_seconds_total")
		w.want(strings.Contains(page, "secret") == shown && strings.Contains(page, "command=") == shown, "with %q the page is\n%s", flag, page)
	}
}
