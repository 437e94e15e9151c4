package namespace

import (
	"testing"
	"testing/synctest"

	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func (m *mount) hears(c OutsideChange) {
	c.Bucket = "data"
	m.ns.Expire(c)
	synctest.Wait()
}

func TestOutsideChangesExpireWhatTheyTouch(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("a/b/f", "both", "kept/", "kept/f")
		m := w.mount()
		m.lists("a/b", "f")
		m.lists("kept", "f")
		m.reads("both", "both")
		m.lacks("new")

		w.fill("new/deep/f", "both/f")
		w.bucket.Remove("a/b/f")
		w.bucket.Remove("kept/f")
		m.hears(OutsideChange{Object: "new/deep/f", Written: w.bucket.Object("new/deep/f").VersionID})
		m.hears(OutsideChange{Object: "both/f"})
		m.hears(OutsideChange{Object: "a/b/f", Removed: true})
		m.hears(OutsideChange{Object: "kept/f", Removed: true})
		m.reads("new/deep/f", "new/deep/f")
		m.reads("both/f", "both/f")
		m.lacks("a")
		m.lacks("kept/f")
		m.lists("kept")
	})
}

func TestOwnAndOddNotificationsDoNoHarm(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.mount()
		w.ok(m.create("own", "written").close())
		own, open := w.bucket.Object("own"), m.create("open", "unsent")
		m.stat("own")
		w.bucket.Take()
		m.hears(OutsideChange{Object: "own", Written: own.VersionID})
		for _, name := range []string{"/", "//", "a//b", "../x", "a/../own", ".", "own\n", "open"} {
			m.hears(OutsideChange{Object: name, Removed: true})
		}
		m.stat("own")
		w.want(len(w.bucket.Take()) == 0, "they cost requests")
		w.ok(open.close())
		w.holds("open", "unsent")
	})
}

func TestSlowReplyToOwnWriteDoesNotBuryALaterChange(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.mount()
		release := w.holdReply(buckettest.Put)
		closed := begin(m.create("f", "ours").close)
		synctest.Wait()
		w.put("f", "theirs, and later")
		m.hears(OutsideChange{Object: "f", Written: w.bucket.Object("f").VersionID})
		release()
		w.ok(closed())
		synctest.Wait()
		m.reads("f", "theirs, and later")
	})
}
