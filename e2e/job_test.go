package e2e

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func (w *world) says(out []byte, want string) {
	w.t.Helper()
	w.want(bytes.Contains(out, []byte(want)), "got %q, without %q", out, want)
}

func TestPinUnpinAndEvict(t *testing.T) {
	const limit = "--file-cache-max-size-mb=16"
	w := newWorld(t)
	kept, others := append(w.fill("kept/f%d", 2, 2*mib), w.bucket.PutSynthetic("kept/small", kib)), w.fill("others/f%d", 12, 2*mib)
	m, second := w.mount(w.cached, limit), w.mount(w.cached, limit)
	w.says(w.run(w.command("warm --pin", m.Path("kept"))), "pinned 3 files")
	w.refuses(w.command("warm --pin", m.Path("others")), "24 MiB", "4.0 MiB", "16 MiB")
	second.reads(others...)
	w.says(w.run(w.command("evict", m.Path("kept"))), "evicted 0 files")
	w.server.Settle()
	second.reads(kept...)
	w.want(w.server.Settle().Reads == 0, "pinned files were downloaded again")
	w.says(w.run(w.command("status", second.Dir)), "Pinned       3 files (4.0 MiB)")

	w.bucket.Delete("kept/f0")
	w.says(w.run(w.command("unpin", second.Path("kept/f0"), second.Path("kept/f1"), second.Path("kept/sm"))), "unpinned 2 files")
	w.says(w.run(w.command("cache usage", w.path("cache"))), "1 file pinned")
	open := m.open("kept/f1", os.O_RDONLY)
	w.says(w.run(w.command("evict", m.Path("kept"))), "evicted 2 files (4.0 MiB)") // the deleted one too
	m.readsAt(open, 0, kept[1].Bytes())
}

func TestTopShowsWhoWaitsOnWhat(t *testing.T) {
	w := newWorld(t)
	w.bucket.PutSynthetic("slow/f", kib)
	m := w.mount("--price-class-a=1000 --price-class-b=0")
	m.stat("slow/f")
	arrived, release := w.hold(gcssim.Read)
	read := make(chan []byte)
	go func() { read <- w.shell(`cat "$1"`, m.Path("slow/f")) }()
	<-arrived
	w.eventually("a wait shows while it lasts", func() bool { return m.status().Waits.BucketSeconds >= 1 })
	view := w.run(w.command("top -n 1", m.Dir))
	release()
	<-read
	w.says(view, "  cat\n")
	w.says(view, "  gs://data/slow/\n")
	m.write("new", []byte("data"))
	s := m.status()
	w.want(s.Waits.Processes[0].Command == "cat" && s.Waits.Seconds <= s.UptimeSeconds && s.Waits.UploadSeconds > 0, "%+v", s.Waits)
	w.want(s.Billing.ClassA > 0 && s.Billing.Cost == float64(s.Billing.ClassA) && s.Billing.ClassA+s.Billing.ClassB+s.Billing.Free == s.Requests, "%+v", s.Billing)
}

func TestListOrSnapshotBoundsPrefetch(t *testing.T) {
	w := newWorld(t)
	wanted := w.fill("set/a/f%02d", 40, kib)
	w.snapshot("gs://data", w.path("snapshot"))
	w.fill("set/a/other%02d", 60, kib)
	var list strings.Builder
	for _, o := range wanted {
		list.WriteString(o.Name + " \r")
	}
	w.ok(os.WriteFile(w.path("list"), []byte(list.String()), 0o644))
	for _, file := range []string{"list", "snapshot"} {
		m := w.mount("--profile=aiml-training --cache-dir", w.path("cache-"+file), "--file-cache-prefetch-list", w.path(file))
		m.reads(wanted[0])
		w.want(w.server.Settle().Downloaded == 40*kib, "%s: not just the listed files were fetched", file)
		m.reads(wanted...)
		s := m.status()
		w.want(w.server.Settle().Reads == 0 && s.PrefetchedBytes >= 39*kib && s.PrefetchUsedBytes == s.PrefetchedBytes, "%s: %+v", file, s)
		w.says(w.shell(`cd "$1"; cistern warm --from-file "$2"`, m.Dir, w.path("list")), "warmed 40 files")
	}
}

func TestCopyStaysInTheBucket(t *testing.T) {
	w := newWorld(t)
	o := w.bucket.PutSynthetic("ck.pt", 9*mib+5)
	w.bucket.Put("best.pt", []byte("older"))
	m := w.mount()
	for _, name := range []string{"best.pt", "new.pt"} {
		to, from := m.create(name, nil), m.open("ck.pt", os.O_RDONLY)
		value(to.ReadFrom(from)) // which is copy_file_range, as in cp
		w.ok(to.Close())
		s := w.server.Take()
		w.want(s.Downloaded == 0 && s.Uploaded < kib, "the copy cost %v, and sent %d bytes", s, s.Uploaded)
		w.stored(name, o.Bytes())
	}
	m.holds("new.pt", o.Bytes())

	// Neither removing nor overwriting its source may change a copy that is still open.
	for i, spoil := range []func(name string){func(name string) { w.ok(os.Remove(m.Path(name))) }, func(name string) { m.write(name, []byte("other")) }} {
		source, name := []string{"best.pt", "new.pt"}[i], fmt.Sprint("copy", i)
		to, from := m.create(name, nil), m.open(source, os.O_RDONLY)
		value(to.ReadFrom(from))
		w.ok(from.Close())
		spoil(source)
		w.ok(to.Close())
		w.stored(name, o.Bytes())
	}
}

func TestWeightsAreLoadedAtOpen(t *testing.T) {
	w := newWorld(t)
	needPassthrough(t)
	shards := w.fill("m/model-%d-of-2.safetensors", 2, 9*mib)
	m := w.mount(w.cached, readOnly)
	m.usesReadPath("passthrough")
	m.reads(shards[0])
	w.want(w.server.Settle().Downloaded == 18*mib, "the other shard was not fetched")
	m.reads(shards[1])
	s := m.status()
	w.want(s.FileCache.Hits+s.FileCache.Misses == 0, "reads have reached the mount: %+v", s.FileCache)
}

func TestHeadCanLeaveTheRestOfAFileAlone(t *testing.T) {
	w := newWorld(t)
	w.server.SetShape(gcssim.Regional)
	w.fill("f%d.gguf", 2, 256*mib)
	m := w.mount(w.cached, readOnly, "--file-cache-stop-load-at-close")
	w.shell(`head -c 100 "$1"/f*`, m.Dir)
	s := w.server.Settle()
	w.want(s.Downloaded < 256*mib, "it cost %v", s)
}
