package pager

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

const (
	pageSize = minSample
	latency  = 100 * time.Millisecond
)

func counter(i int) string { return fmt.Sprintf("d/sample_%06d.jpg", i) }

// filled returns a bucket of count objects, whose pages are short enough to keep a test quick.
func filled(count int, name func(int) string) *buckettest.Bucket {
	b := buckettest.New()
	b.PageSize = pageSize
	for i := range count {
		b.Store(name(i), nil)
	}
	return b
}

func newPager(b bucket.Reader) *Pager {
	return New(b, bucket.Query{Prefix: "d/", Shallow: true}, func() int64 { return time.Now().UnixNano() })
}

func always(fate buckettest.Fate) func(buckettest.Request) buckettest.Fate {
	return func(buckettest.Request) buckettest.Fate { return fate }
}

func next(ctx context.Context, t *testing.T, p *Pager) Page {
	t.Helper()
	page, err := p.Next(ctx)
	if err != nil {
		t.Fatal(err)
	}
	return page
}

// readAll calls Next again after each outage, and returns how many it met.
func readAll(t *testing.T, p *Pager) (names []string, outages int) {
	t.Helper()
	for {
		page, err := p.Next(t.Context())
		if errors.Is(err, bucket.ErrUnavailable) {
			outages++
			continue
		}
		if err != nil {
			t.Fatal(err)
		}
		names = append(names, sortedNames(page)...)
		if len(names) > 0 && page.Reached != names[len(names)-1] {
			t.Fatalf("Reached is %q after %q", page.Reached, names[len(names)-1])
		}
		if page.Last {
			return names, outages
		}
	}
}

// wantListing compares names with the shallow listing of d/.
func wantListing(t *testing.T, b *buckettest.Bucket, names []string) {
	t.Helper()
	want := b.Names()
	for i, name := range want {
		if slash := strings.Index(name[len("d/"):], "/"); slash >= 0 {
			want[i] = name[:len("d/")+slash+1]
		}
	}
	want = slices.Compact(want)
	if !slices.Equal(names, want) {
		t.Fatalf("listed %d names (in order: %v), want %d", len(names), slices.IsSorted(names), len(want))
	}
}

func TestEveryNameComesOnceAndInOrderWhenRepliesAreReordered(t *testing.T) {
	const count = 2000
	random := rand.New(rand.NewPCG(1, 2))
	for title, name := range map[string]func(int) string{
		"counters":          counter,
		"unpadded counters": func(i int) string { return fmt.Sprintf("d/%d", i) },
		"hashes":            func(int) string { return fmt.Sprintf("d/%016x", random.Uint64()) },
		"subdirectories":    func(i int) string { return fmt.Sprintf("d/n%05d/%d", i/2, i) },
		"files among dirs":  func(i int) string { return fmt.Sprintf("d/%05d%s", i/2, []string{"", "/f"}[i%2]) },
		"sparse then dense": func(i int) string { return fmt.Sprintf("d/%08d", min(i, 300)*1000+i) },
		"dense then sparse": func(i int) string { return fmt.Sprintf("d/%08d", max(i-300, 0)*1000+i) },
		"not ASCII":         func(i int) string { return fmt.Sprintf("d/é%c%d", '一'+rune(i/7), i) },
	} {
		t.Run(title, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b, delays := filled(count, name), rand.New(rand.NewPCG(3, 4))
				b.SetRule(func(buckettest.Request) buckettest.Fate {
					return buckettest.Fate{After: time.Duration(delays.Int64N(int64(latency)))}
				})
				names, _ := readAll(t, newPager(b))
				wantListing(t, b, names)
				requests, pages := len(b.Take()), len(names)/pageSize
				if requests > 3*pages+maxRanges {
					t.Errorf("%d requests for %d pages", requests, pages)
				}
			})
		})
	}
}

func TestLongListingTakesFarFewerRoundTripsThanPages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pages = 60
		b := filled(pages*pageSize, counter)
		b.SetRule(always(buckettest.Fate{After: latency}))
		start := time.Now()
		names, _ := readAll(t, newPager(b))
		wantListing(t, b, names)
		if trips := time.Since(start) / latency; trips > pages/3 {
			t.Errorf("%d round trips for %d pages", int(trips), pages)
		}
	})
}

func TestRequestsRunOnlyABoundedWayAheadOfTheReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := filled(60*pageSize, counter)
		p, unread, most := newPager(b), 0, 0
		for last := false; !last; {
			last = next(t.Context(), t, p).Last
			synctest.Wait()
			unread += len(b.Take()) - 1
			most = max(most, unread)
		}
		if most < maxRanges/2 || most >= maxRanges {
			t.Errorf("up to %d pages were waiting for the reader, want nearly %d", most, maxRanges)
		}
	})
}

func TestPageHoldsFiveThousandNames(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := filled(5001, counter)
		b.PageSize = 0
		p := newPager(b)
		first, second := next(t.Context(), t, p), next(t.Context(), t, p)
		if len(first.Objects) != 5000 || first.Last || len(second.Objects) != 1 || !second.Last {
			t.Errorf("pages of %d and %d names", len(first.Objects), len(second.Objects))
		}
	})
}

func TestFirstPagesCostOneRequestEach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := filled(10*pageSize, counter)
		p := newPager(b)
		for range serialPages {
			next(t.Context(), t, p)
		}
		synctest.Wait()
		requests := len(b.Take())
		if requests != serialPages {
			t.Errorf("%d requests for %d pages", requests, serialPages)
		}
	})
}

func TestListingGoesOnAfterFailedPages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, requests := filled(20*pageSize, counter), 0
		b.SetRule(func(buckettest.Request) (fate buckettest.Fate) {
			requests++
			if requests%3 == 0 {
				fate.Err = bucket.ErrUnavailable
			}
			return fate
		})
		names, outages := readAll(t, newPager(b))
		wantListing(t, b, names)
		if outages != requests/3 {
			t.Errorf("%d of %d failures were reported", outages, requests/3)
		}
	})
}

func TestPageIsStampedWhenAskedForAndNotWhenRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPager(filled(10*pageSize, counter))
		for range serialPages + 1 {
			next(t.Context(), t, p)
		}
		asked := time.Now().UnixNano()
		time.Sleep(time.Hour)
		page := next(t.Context(), t, p)
		if page.AskedAt != asked {
			t.Errorf("a page that was fetched ahead seems %v newer than it is", time.Duration(page.AskedAt-asked))
		}
	})
}

// synctest fails the test if a request is still waiting at its end.
func TestCancellingEndsTheRequestsSentAhead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := filled(10*pageSize, counter)
		p := newPager(b)
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		for range serialPages {
			next(ctx, t, p)
		}
		b.Take()
		b.SetRule(always(buckettest.Fate{HoldBefore: make(chan struct{})}))
		_, err := p.Next(ctx)
		requests := len(b.Take())
		if !errors.Is(err, context.DeadlineExceeded) || requests < 2 {
			t.Errorf("got %v with %d requests under way", err, requests)
		}
	})
}

func TestCutsAreValidNamesInOrderForAnySample(t *testing.T) {
	letters := []rune("0189afAZz_-./é一😀")
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		alphabet := letters[random.IntN(len(letters)-2):]
		word := func(length int) string {
			runes := make([]rune, length)
			for i := range runes {
				runes[i] = alphabet[random.IntN(len(alphabet))]
			}
			return string(runes)
		}
		sample, prefix := make([]string, minSample), word(random.IntN(4))
		for i := range sample {
			sample[i] = prefix + word(1+random.IntN(12))
		}
		slices.Sort(sample)
		sample = sample[:1+random.IntN(len(sample))]
		previous := sample[len(sample)-1]
		for i, cut := range extrapolate(sample, maxRanges) {
			if cut <= previous || !utf8.ValidString(cut) || i >= maxRanges {
				t.Fatalf("seed %d: cut %d is %q, after %q", seed, i, cut, previous)
			}
			previous = cut
		}
	}
}
