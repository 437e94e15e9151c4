package waits

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestOverlappingWaitsCountOnceInTheShareAndEachInTheRanking(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r Recorder
		zero, trainer, shell := time.Now(), Process{1, "python"}, Process{2, "sh"}
		wait := func(cause Cause, from, to time.Duration, by Process, dir string) {
			r.Add(Wait{Cause: cause, Start: zero.Add(from * time.Second), End: zero.Add(to * time.Second), By: by, Dir: dir})
		}
		wait(Bucket, 1, 2, shell, "b")
		wait(CacheDisk, 3, 4, trainer, "a")
		wait(Bucket, 8, 9, shell, "b")
		wait(Bucket, 0, 10, trainer, "a")
		wait(Uploads, 12, 13, shell, "c")
		time.Sleep(13 * time.Second)
		got := r.Report()
		if got.Anything != 11*time.Second || got.ByCause != [causes]time.Duration{10 * time.Second, time.Second, time.Second} {
			t.Errorf("the shares are %v and %v", got.Anything, got.ByCause)
		}
		if !slices.Equal(got.Processes, []Ranked[Process]{{trainer, 11 * time.Second}, {shell, 3 * time.Second}}) || got.Dirs[0] != (Ranked[string]{"a", 11 * time.Second}) {
			t.Errorf("the rankings are %v and %v", got.Processes, got.Dirs)
		}
		time.Sleep(2 * period)
		if later := r.Report(); len(later.Processes) > 0 || later.Anything != got.Anything {
			t.Errorf("a minute later: %+v", later)
		}
	})
}
