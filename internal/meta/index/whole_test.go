package index

import (
	"testing"
	"time"
)

func asSoleWriter(o *Options) { o.SoleWriter, o.NegativeTTL = true, 0 }

func TestSoleWriterKnowsWhatItsDirectoriesLack(t *testing.T) {
	inWorld(t, func(w *world) {
		w.store("listed/f")
		w.list("listed/")
		w.tree.MadeDir("made/")
		w.requests()
		w.finds("made/", "new", Absent)
		w.finds("listed/", "new", Absent)
		w.sent(0)
		if !w.tree.KnownEmpty("made/") || w.tree.KnownEmpty("listed/") {
			t.Error("the wrong directory is known to be empty")
		}

		w.store("made/new", "listed/new")
		w.tree.Forget("made/", "other")
		w.finds("made/", "new", File)
		<-time.After(ttl)
		w.finds("listed/", "new", File)
	}, asSoleWriter)
}

func TestOtherMountsAskAboutEveryName(t *testing.T) {
	inWorld(t, func(w *world) {
		w.tree.MadeDir("made/")
		w.store("made/theirs")
		w.finds("made/", "theirs", File)
	})
}
