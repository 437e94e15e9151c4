package buckettest_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// The conformance tests of package gcs check this bucket's answers. These check its controls.

func always(fate buckettest.Fate) func(buckettest.Request) buckettest.Fate {
	return func(buckettest.Request) buckettest.Fate { return fate }
}

// deleteUnder starts to delete the object "f" of a new bucket, and returns once the call has ended or waits.
func deleteUnder(ctx context.Context, fate buckettest.Fate) (*buckettest.Bucket, <-chan error) {
	b, reply := buckettest.New(), make(chan error, 1)
	o := b.Store("f", nil)
	b.SetRule(always(fate))
	go func() { reply <- b.Delete(ctx, bucket.Ref{Name: "f", VersionID: o.VersionID}) }()
	synctest.Wait()
	return b, reply
}

func TestHoldsSeparateArrivalEffectAndReply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		before, after := make(chan struct{}), make(chan struct{})
		b, reply := deleteUnder(t.Context(), buckettest.Fate{HoldBefore: before, HoldAfter: after})
		if got := b.Take(); !slices.Equal(got, []buckettest.Request{{Method: buckettest.Delete, Name: "f"}}) || b.Object("f") == nil {
			t.Fatalf("held before its effect: requests %v, names %q", got, b.Names())
		}
		close(before)
		synctest.Wait()
		if b.Object("f") != nil || len(reply) > 0 {
			t.Fatalf("held before its reply: %d replies, names %q", len(reply), b.Names())
		}
		close(after)
		if err := <-reply; err != nil {
			t.Error(err)
		}
	})
}

func TestFates(t *testing.T) {
	for name, c := range map[string]struct {
		fate    buckettest.Fate
		err     error
		took    time.Duration
		applied bool
	}{
		"delayed":      {buckettest.Fate{Before: time.Second, After: 2 * time.Second}, nil, 3 * time.Second, true},
		"late request": {buckettest.Fate{Before: time.Hour}, context.DeadlineExceeded, time.Minute, false},
		"late reply":   {buckettest.Fate{After: time.Hour}, context.DeadlineExceeded, time.Minute, true},
		"refused":      {buckettest.Fate{Err: bucket.ErrPermission}, bucket.ErrPermission, 0, false},
		"lost reply":   {buckettest.Fate{LoseReply: true}, bucket.ErrUnavailable, 0, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			start := time.Now()
			b, reply := deleteUnder(ctx, c.fate)
			err := <-reply
			if !errors.Is(err, c.err) || time.Since(start) != c.took || (b.Object("f") == nil) != c.applied {
				t.Errorf("%s: got %v after %v, leaving %q", name, err, time.Since(start), b.Names())
			}
		})
	}
}

func TestFlipByteDamagesOnlyWhatIsInTransit(t *testing.T) {
	b, data := buckettest.New(), []byte("abc")
	o := b.Store("f", data)
	b.SetRule(always(buckettest.Fate{FlipByte: true}))
	body, err := b.Read(t.Context(), bucket.Range{Name: "f", VersionID: o.VersionID, Length: 3})
	if err != nil {
		t.Fatal(err)
	}
	got, err := io.ReadAll(body)
	if err != nil || !bytes.Equal(got, []byte{'a', ^byte('b'), 'c'}) || !bytes.Equal(b.Data("f"), data) {
		t.Errorf("read %q, %v from %q", got, err, b.Data("f"))
	}
	_, err = b.Put(t.Context(), bucket.Target{Name: "g"}, bytes.NewReader(data), o.Content())
	if !errors.Is(err, bucket.ErrChecksum) || b.Object("g") != nil {
		t.Errorf("a damaged upload gave %v, leaving %q", err, b.Names())
	}
	if requests := b.Take(); buckettest.Count(requests, buckettest.Put) != 1 || len(b.Take()) != 0 {
		t.Errorf("got requests %v", requests)
	}
}

func TestEditKeepsTheGeneration(t *testing.T) {
	b := buckettest.New()
	old := b.Store("f", nil)
	b.Edit("f", func(a *bucket.Attrs) { a.Metadata["k"] = "v" })
	if o := b.Object("f"); o.Version != old.Version || o.AttrsID != 2 || o.Metadata["k"] != "v" {
		t.Errorf("edited %+v into %+v", old, o)
	}
}

func TestGenerationsAreUniqueButUnordered(t *testing.T) {
	b := buckettest.New()
	var generations []int64
	for range 1000 {
		generations = append(generations, int64(b.Store("f", nil).VersionID))
	}
	sorted := slices.Sorted(slices.Values(generations))
	if slices.IsSorted(generations) || sorted[0] <= 0 || len(slices.Compact(sorted)) != 1000 {
		t.Errorf("got %v", generations)
	}
}
