package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// ErrOffline is for bytes that an offline mount would have to download.
var ErrOffline = errors.New("it is not cached, and the mount is offline")

// view is a bucket as a snapshot found it. Only the objects' bytes come from the service.
type view struct {
	bucket.Reader // It is nil if the mount is offline.
	snapshot      *Snapshot
	log           *slog.Logger
}

// View returns the bucket as it was. live is nil for a mount that is offline.
func (s *Snapshot) View(live bucket.Reader, log *slog.Logger) bucket.Reader {
	return &view{Reader: live, snapshot: s, log: log}
}

func (v *view) from(name string) *Cursor {
	c := &Cursor{snapshot: v.snapshot, block: v.snapshot.readAndKeep}
	c.Seek(name)
	return c
}

func (v *view) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	o, err := v.from(name).Next(ctx)
	if err == nil && (o == nil || o.Name != name) {
		return nil, bucket.ErrNotFound
	}
	return o, err
}

// StatFolder gives no time, since a snapshot holds none of a folder.
func (v *view) StatFolder(ctx context.Context, name string) (time.Time, error) {
	o, err := v.from(name).Next(ctx)
	if err == nil && (o == nil || !strings.HasPrefix(o.Name, name)) {
		return time.Time{}, bucket.ErrNotFound
	}
	return time.Time{}, err
}

// List uses the first name of the next page as a page's token.
func (v *view) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	page, c := new(bucket.Page), v.from(max(q.Prefix, q.From, q.PageToken))
	var found []*bucket.Object // Objects are large, so they are copied once their number is known.
	for room := cmp.Or(q.Limit, bucket.MaxPage); ; room-- {
		o, err := c.Next(ctx)
		if err != nil {
			return nil, err
		}
		if o == nil || !strings.HasPrefix(o.Name, q.Prefix) || q.Before != "" && o.Name >= q.Before {
			break
		}
		if room == 0 {
			page.NextToken = o.Name
			break
		}
		subdir, below, nested := strings.Cut(o.Name[len(q.Prefix):], "/")
		folded := q.Shallow && nested
		if !folded || below == "" {
			found = append(found, o)
		}
		if folded {
			page.Prefixes = append(page.Prefixes, q.Prefix+subdir+"/")
			c.Seek(format.AfterDir(q.Prefix + subdir + "/"))
		}
	}
	page.Objects = slices.Grow(page.Objects, len(found))
	for _, o := range found {
		page.Objects = append(page.Objects, *o)
	}
	return page, nil
}

func (v *view) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	if v.Reader == nil {
		return nil, fmt.Errorf("reading %q: %w", r.Name, ErrOffline)
	}
	body, err := v.Reader.Read(ctx, r)
	if errors.Is(err, bucket.ErrNotFound) {
		v.log.Warn("an object has been replaced or deleted since the snapshot, and the bucket has not kept its old version",
			"bucket", v.snapshot.Bucket, "object", r.Name, "version", r.VersionID)
	}
	return body, err
}
