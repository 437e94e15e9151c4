package diskcache

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

func TestUsageVerifyAndClear(t *testing.T) {
	c := startRoomy(t)
	var good []item
	for _, identity := range []string{"good", "bad"} {
		small, sealed := newItem(identity+" small", 100), newItem(identity+" sealed", largeSize)
		half, split := newItem(identity+" partial", largeSize), newItem(identity+" split", 100).segmented()
		mustStore(t, c, small, sealed, split)
		check(t, storeBlocks(c.Object(half.Key), half, 0, 2))
		if identity == "good" {
			good = []item{small, sealed, split}
			continue
		}
		for _, n := range []name{small.name(whole), sealed.name(whole), half.name(partial), split.segment(0)} {
			flipByte(t, c.path(n), 50)
		}
	}
	run := func(command func(context.Context, string) (Report, error), want Report) {
		t.Helper()
		want.Bytes = c.Stats().Used
		got, err := command(t.Context(), c.opts.Dir)
		check(t, err)
		wantEqual(t, "report", got, want)
		wantBalanced(t, c)
	}
	run(Usage, Report{Entries: 8, Partial: 4})
	run(Verify, Report{Entries: 8, Partial: 4, Damaged: 4, Removed: 4})
	wantCached(t, c, good...)
	run(Clear, Report{Entries: 4, Partial: 2, Removed: 4})
	run(Usage, Report{})
	mustStore(t, c, good...)
	wantCached(t, c, good...)
}

func TestVerifySparesAnEntryThatIsBeingWritten(t *testing.T) {
	c, it := startRoomy(t), newItem("a", 100)
	claim, err := c.ClaimSmall(it.Key, make([]byte, 100))
	check(t, err)
	_, err = claim.file.WriteAt(it.data[:50], 0)
	check(t, err)
	report, err := Verify(t.Context(), c.opts.Dir)
	check(t, err)
	wantEqual(t, "damaged entries", report.Damaged, 0)
	check(t, claim.Write(it.data))
	wantCached(t, c, it)
}

func TestUsageCreatesNothing(t *testing.T) {
	dir := t.TempDir()
	_, err := Usage(t.Context(), filepath.Join(dir, "missing"))
	wantErr(t, err, fs.ErrNotExist)
	report, err := Usage(t.Context(), dir)
	check(t, err)
	wantEqual(t, "report", report, Report{})
	made, err := os.ReadDir(dir)
	check(t, err)
	wantEqual(t, "files made", len(made), 0)
}

func TestCancelledClearSaysSo(t *testing.T) {
	c, it := startRoomy(t), newItem("a", 100)
	mustStore(t, c, it)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := Clear(ctx, c.opts.Dir)
	wantErr(t, err, context.Canceled)
	wantCached(t, c, it)
}
