package diskcache

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func startLogged(t *testing.T, opts Options) (*Cache, *strings.Builder) {
	log := new(strings.Builder)
	opts.Log = slog.New(slog.NewTextHandler(log, nil))
	return start(t, opts), log
}

func TestCachingResumesInADeletedDirectory(t *testing.T) {
	for _, pattern := range []string{"", "*", "*/*", "*/*/*", "*/*/??", "*/*/*/*", "*/*/ledger"} {
		t.Run("rm -r dir/"+pattern, func(t *testing.T) {
			c, log := startLogged(t, Options{Dir: filepath.Join(t.TempDir(), "dir"), Limit: limitFor(2, largeSize)})
			items := append(series("small", 1, 100), series("large", 2, largeSize)...)
			mustStore(t, c, items[:2]...)
			o := c.Object(items[2].Key)
			check(t, storeBlocks(o, items[2], 0, 3))
			doomed, err := filepath.Glob(filepath.Join(c.opts.Dir, pattern))
			check(t, err)
			for _, path := range doomed {
				check(t, os.RemoveAll(path))
			}
			check(t, storeBlocks(o, items[2], 3, largeBlocks))
			mustStore(t, c, items...)
			wantCached(t, c, items...)
			c.sweep()
			wantBalanced(t, c)
			if strings.Count(log.String(), "\n") > 1 {
				t.Errorf("want one warning at most:\n%s", log)
			}
		})
	}
}

func TestFailingDiskWarnsOnce(t *testing.T) {
	c, log := startLogged(t, Options{Dir: t.TempDir(), Limit: roomy, Fail: func(string) error { return unix.EROFS }})
	items := []item{newItem("a", 1), newItem("b", largeSize)}
	for _, it := range items {
		wantErr(t, store(c, it), unix.EROFS)
	}
	wantEqual(t, "warnings", strings.Count(log.String(), "cannot be written"), 1)
	c.opts.Fail = nil
	mustStore(t, c, items...)
	wantCached(t, c, items...)
}

func TestBackgroundWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, it := startRoomy(t), newItem("a", largeSize)
		mustStore(t, first, it)
		check(t, os.Remove(filepath.Join(first.root(), ledgerName)))
		c, err := Open(first.opts)
		check(t, err)
		defer c.Close()
		synctest.Wait()
		wantBalanced(t, c)

		o := c.Object(it.Key)
		wantEqual(t, "blocks", hitsIn(t, o, it), largeBlocks)
		used := time.Now()
		time.Sleep(2 * max(idleHandle, writeWhenRoomy))
		wantEqual(t, "an idle entry is open", o.Known(0), false)
		info, err := os.Stat(c.path(it.name(whole)))
		check(t, err)
		wantEqual(t, "the use was saved", info.ModTime().Equal(used), true)
	})
}

func TestUsersOwnFilesAreUntouched(t *testing.T) {
	c, items := start(t, Options{Dir: t.TempDir(), Limit: limitFor(2, 100<<10)}), series("a", 5, 100<<10)
	mustStore(t, c, items[0])
	stray := items[0].name(whole)
	own := []string{
		filepath.Join(c.opts.Dir, stray.String()), filepath.Join(c.root(), "notes"),
		c.path(stray) + ".bak", filepath.Join(c.root(), "00", "notes.part"),
	}
	for _, path := range own {
		check(t, os.WriteFile(path, []byte("mine"), 0o600))
		check(t, os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
	}
	mustStore(t, c, items...)
	for _, command := range []func(context.Context, string) (Report, error){Verify, Clear} {
		_, err := command(t.Context(), c.opts.Dir)
		check(t, err)
	}
	for _, path := range own {
		got, err := os.ReadFile(path)
		check(t, err)
		wantEqual(t, path, string(got), "mine")
	}
}

// snapshot describes a tree closely enough to show any change to it.
func snapshot(t *testing.T, dir string) (text string) {
	t.Helper()
	check(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		var st unix.Stat_t
		err = errors.Join(err, unix.Lstat(path, &st))
		text += fmt.Sprintln(path, st.Size, st.Mtim, st.Ctim)
		return err
	}))
	return text
}

func TestPlantedSymlinksAreNotFollowed(t *testing.T) {
	small, large := newItem("a", 100), newItem("a", largeSize)
	for title, tc := range map[string]struct {
		it    item
		file  name
		shard bool
	}{
		"small": {it: small, file: small.name(whole)}, "shard": {it: small, file: small.name(whole), shard: true},
		"sealed": {it: large, file: large.name(whole)}, "partial": {it: large, file: large.name(partial)},
		"segment": {it: large.segmented(), file: large.segment(0)},
	} {
		t.Run(title, func(t *testing.T) {
			c, outside := startRoomy(t), t.TempDir()
			target, link := filepath.Join(outside, tc.file.String()), c.path(tc.file)
			check(t, os.WriteFile(target, tc.it.data, 0o600))
			if tc.shard {
				target, link = outside, filepath.Dir(link)
			}
			check(t, errors.Join(os.MkdirAll(filepath.Dir(link), 0o700), os.Symlink(target, link)))
			before := snapshot(t, outside)
			wantHits(t, c, tc.it, 0)
			c.Touch(tc.it.Key)
			c.sweep()
			mustStore(t, c, tc.it)
			wantCached(t, c, tc.it)
			_, err := Clear(t.Context(), c.opts.Dir)
			check(t, err)
			wantEqual(t, "the symlink's target", snapshot(t, outside), before)
		})
	}
}

func TestFIFOIsAMiss(t *testing.T) {
	c, it := startRoomy(t), newItem("a", 100)
	path := c.path(it.name(whole))
	check(t, errors.Join(os.Mkdir(filepath.Dir(path), 0o700), unix.Mkfifo(path, 0o600)))
	wantHits(t, c, it, 0)
}

func wantRefusal(t *testing.T, dir, culprit string) {
	t.Helper()
	_, openErr := Open(Options{Dir: dir, Limit: roomy})
	_, clearErr := Clear(t.Context(), dir)
	for _, err := range []error{openErr, clearErr} {
		if err == nil || !strings.Contains(err.Error(), culprit) {
			t.Errorf("got %v, want a refusal that names %s", err, culprit)
		}
	}
}

func TestSymlinkForLedgerOrPrivateDirectoryIsRefused(t *testing.T) {
	for _, part := range []string{ledgerName, "."} {
		c, outside := startRoomy(t), t.TempDir()
		mustStore(t, c, newItem("a", 1))
		link, target := filepath.Join(c.root(), part), filepath.Join(outside, "target")
		check(t, errors.Join(os.Rename(link, target), os.Symlink(target, link)))
		before := snapshot(t, outside)
		wantRefusal(t, c.opts.Dir, link)
		wantEqual(t, "the symlink's target", snapshot(t, outside), before)
	}
}

func TestAnotherOwnersDirectoryIsRefused(t *testing.T) {
	c := startRoomy(t)
	private := c.root()
	if err := os.Chown(private, os.Geteuid()+1, -1); err != nil {
		t.Skip("giving a directory away needs root:", err)
	}
	wantRefusal(t, c.opts.Dir, private+" belongs to user")
}
