package e2e

import (
	"encoding/json"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// inAppendableBucket runs a test over each protocol, on a bucket whose objects can be appended to. Its listings
// show old sizes, and finalizing an object changes its version, since the service's reference rules out neither.
func inAppendableBucket(t *testing.T, test func(w *world)) {
	t.Helper()
	t.Parallel()
	for _, protocol := range []string{"http1", "grpc"} {
		t.Run(protocol, func(t *testing.T) {
			w := makeWorld(t, true)
			w.protocol, w.bucket.Zonal, w.bucket.SizesLag, w.bucket.FinalizingRenumbers = protocol, true, true, true
			test(w)
		})
	}
}

func TestAppendableLogIsSentOnce(t *testing.T) {
	inAppendableBucket(t, func(w *world) {
		m, data := w.mount(w.cached, "--metadata-cache-ttl-secs=0"), noise(1, 10*mib)
		log := m.open("log", os.O_WRONLY|os.O_CREATE|os.O_APPEND)
		for from, to := 0, 10; to <= 10*mib; from, to = to, to*32 {
			w.append(log, data[from:to])
			w.ok(log.Sync())
			w.stored("log", data[:to])
			m.lists("", "log")
			m.holds("log", data[:to])
		}
		w.ok(log.Close())
		w.shell(`printf end >>"$1"`, m.Path("log"))
		want := slices.Concat(data, []byte("end"))
		w.stored("log", want)
		sent := w.server.Take().Uploaded
		w.want(sent == int64(len(want)), "%d bytes were sent for %d", sent, len(want))
		mtime := m.stat("log").ModTime()
		m.unmount()
		w.holdsOnly("log")
		w.want(len(w.bucket.Folders()) == 0, "the bucket has the folders %q", w.bucket.Folders())
		m = w.mount(w.cached)
		m.holds("log", want)
		w.want(m.stat("log").ModTime().Equal(mtime), "the time has gone from %v to %v", mtime, m.stat("log").ModTime())
	})
}

func TestCachesFollowAnUnfinalizedObject(t *testing.T) {
	inAppendableBucket(t, func(w *world) {
		data := noise(2, 20*mib)
		w.bucket.PutUnfinalized("f", data[:100])
		step := w.useClock()
		m := w.mount(w.cached)
		tail := m.open("f", os.O_RDONLY)
		for _, size := range []int{100, 5000, 9*mib + 1, 20 * mib} {
			o := w.bucket.Append("f", data[w.bucket.Get("f").Size:size])
			step(2 * time.Minute)
			w.eventually("the size shows", func() bool { return m.stat("f").Size() == int64(size) })
			m.readsAt(tail, 0, data[:size])
			m.rereads(o)
		}
		w.ok(tail.Close())
		m.unmount()
		w.server.Take()
		w.mount(w.cached).holds("f", data)
		downloaded := w.server.Take().Downloaded
		w.want(downloaded < mib, "a new mount downloaded %d bytes", downloaded)
	})
}

func TestAppenderThatIsTakenOverFails(t *testing.T) {
	inAppendableBucket(t, func(w *world) {
		w.bucket.PutUnfinalized("log", []byte("one\n"))
		first, second := w.mount(), w.mount()
		log := first.open("log", os.O_WRONLY|os.O_APPEND)
		w.append(log, []byte("two\n"))
		w.ok(log.Sync())
		w.shell(`echo three >>"$1"`, second.Path("log"))
		w.append(log, []byte("late\n"))
		w.fails(log.Sync(), syscall.ESTALE)
		w.stored("log", []byte("one\ntwo\nthree\n"))
		_ = log.Close()
		first.unmount()
		var kept []rescue.File
		w.ok(json.Unmarshal(w.run(w.command("rescue list --json")), &kept))
		w.refuses(w.command("rescue upload --all", w.connection()), "gs://data/log")
		w.run(w.command("rescue upload --to gs://data/late", w.connection(), kept[0].Name))
		w.stored("late", []byte("one\ntwo\nlate\n"))
	})
}

func TestAppendableBucketTakesCopiesAppendsAndSnapshots(t *testing.T) {
	inAppendableBucket(t, func(w *world) {
		data := noise(3, 3*mib)
		w.bucket.Put("finalized", data)
		m := w.mount("--finalize-file-for-rapid --write-parallel-uploads=4")
		w.every(3, gcssim.Write, gcssim.LoseReply)
		w.shell(`cd "$1"; mkdir d; cp finalized d/copy; printf end >>finalized; ln -s finalized link; mv d e`, m.Dir)
		w.server.SetFaults(nil)
		m.holds("link", slices.Concat(data, []byte("end")))
		m.unmount()
		w.stored("e/copy", data)
		for _, name := range w.bucket.Names() {
			w.want(!w.bucket.Get(name).Unfinalized, "%s is not finalized", name)
		}
		w.run(w.command("snapshot create", w.connection(), "gs://data/e gs://data/snapshot"))
		w.mount("--snapshot=gs://data/snapshot").holds("copy", data)
	})
}
