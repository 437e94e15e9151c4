package snapshot

import (
	"context"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/meta/pager"
)

const statsAtOnce = 64

// AddListed adds what a bucket holds under the writer's prefix, and calls progress after each page.
func (w *Writer) AddListed(ctx context.Context, b bucket.Reader, progress func(Info)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pages := pager.New(b, bucket.Query{Prefix: w.info.Prefix}, func() int64 { return 0 })
	for {
		page, err := pages.Next(ctx)
		if err == nil {
			err = addChecksums(ctx, b, page.Objects)
		}
		for i := 0; i < len(page.Objects) && err == nil; i++ {
			err = w.addUnlessTemporary(&page.Objects[i])
		}
		if err != nil || page.Last {
			return err
		}
		progress(w.info)
	}
}

func (w *Writer) addUnlessTemporary(o *bucket.Object) error {
	if strings.HasPrefix(o.Name, w.info.Prefix+bucket.TempDir) || bucket.IsTemp(o.Name) {
		return nil
	}
	return w.Add(o)
}

// addChecksums asks for the checksums that a listing has left out, since a mount of the snapshot could not do that later.
func addChecksums(ctx context.Context, b bucket.Reader, objects []bucket.Object) error {
	stats, ctx := errgroup.WithContext(ctx)
	stats.SetLimit(statsAtOnce)
	for i := range objects {
		o := &objects[i]
		if !o.Appendable && (o.ChecksumKind != bucket.Withheld || o.Size == 0) {
			continue
		}
		stats.Go(func() error {
			live, err := b.Stat(ctx, o.Name)
			if err == nil {
				o.Version = o.Merge(live.Version)
			}
			return bucket.Unless(err, bucket.ErrNotFound)
		})
	}
	return stats.Wait()
}
