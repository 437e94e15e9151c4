package buckettest

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

// Layout implements gcs.API.
func (b *Bucket) Layout(ctx context.Context, prefix string) (gcs.Layout, error) {
	return fetch(ctx, b, Request{Method: Layout, Name: prefix}, func() (gcs.Layout, error) {
		return gcs.Layout{Hierarchical: b.Hierarchical, Zonal: b.Zonal}, nil
	})
}

// Retains implements gcs.API.
func (b *Bucket) Retains(ctx context.Context) (bool, error) {
	return fetch(ctx, b, Request{Method: Retains}, func() (bool, error) { return b.Retention, nil })
}

// List implements gcs.API. A page's token is the first name of the next page.
func (b *Bucket) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	return fetch(ctx, b, Request{Method: List, Name: q.Prefix}, func() (*bucket.Page, error) { return b.page(q), nil })
}

// page requires b.mu.
func (b *Bucket) page(q bucket.Query) *bucket.Page {
	page := new(bucket.Page)
	if b.Hierarchical && q.Shallow {
		page.FoldersCreated = maps.Clone(b.folders)
	}
	room := min(cmp.Or(q.Limit, bucket.MaxPage), cmp.Or(b.PageSize, bucket.MaxPage))
	for _, name := range b.matches(q) {
		prefix := foldedPrefix(q, name)
		if prefix != "" && len(page.Prefixes) > 0 && page.Prefixes[len(page.Prefixes)-1] == prefix {
			continue
		}
		if room == 0 {
			page.NextToken = name
			break
		}
		room--
		if prefix != "" {
			page.Prefixes = append(page.Prefixes, prefix)
		}
		live := b.objects[name]
		if live != nil && (prefix == "" || prefix == name) {
			page.Objects = append(page.Objects, b.lagging(listed(live)))
		}
	}
	return page
}

// matches returns, in order, the objects and folders that q has yet to list. It requires b.mu.
func (b *Bucket) matches(q bucket.Query) []string {
	wanted := func(name string) bool {
		return strings.HasPrefix(name, q.Prefix) && name >= max(q.From, q.PageToken) && (q.Before == "" || name < q.Before)
	}
	var names []string
	for name := range b.objects {
		if wanted(name) {
			names = append(names, name)
		}
	}
	for name := range b.folders {
		if q.Shallow && name != q.Prefix && wanted(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// foldedPrefix returns the prefix that stands for name in a listing, or "" if there is none.
func foldedPrefix(q bucket.Query, name string) string {
	child, _, deeper := strings.Cut(name[len(q.Prefix):], "/")
	if !q.Shallow || !deeper {
		return ""
	}
	return q.Prefix + child + "/"
}

// lagging returns o as any call but Stat describes it.
func (b *Bucket) lagging(o bucket.Object) bucket.Object {
	if b.SizesLag && o.Appendable {
		o.Size /= 2
	}
	return o
}

// listed is what a listing tells of an object.
func listed(live *stored) bucket.Object {
	o := *live.describe()
	if o.KMSKey != "" {
		o.Checksum, o.ChecksumKind = 0, bucket.Withheld
	}
	o.Attrs = bucket.Attrs{Metadata: o.Metadata}
	return o
}
