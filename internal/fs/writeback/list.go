package writeback

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sort"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// checksAtOnce bounds the requests that find out whether directories will be left.
const checksAtOnce = 32

// position is where a listing goes on. It is the content of a page token.
type position struct {
	Token string `json:"token,omitempty"` // the bucket's
	From  []byte `json:"from,omitempty"`  // of the query that the token belongs to
	After []byte `json:"after,omitempty"` // the last name that has been dealt with
	// Wide means that the last page had only names that the queue removes, so the next should be as long as it can be.
	Wide bool `json:"wide,omitempty"`
}

// item is a name in a page. In a shallow listing, a directory's placeholder is both an object and a prefix.
type item struct {
	name     string
	object   *bucket.Object
	isPrefix bool
}

// List implements bucket.Reader.
func (v view) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	defer v.q.watch()()
	var at position
	_ = json.Unmarshal([]byte(q.PageToken), &at) // the first page has none
	asked := q
	asked.From, asked.PageToken = max(q.From, string(at.From)), at.Token
	if at.Wide {
		asked.Limit = 0
	}
	page, err := v.reader.List(ctx, asked)
	for err == nil && page.NextToken != "" && lastName(page) <= string(at.After) {
		asked.PageToken = page.NextToken
		page, err = v.reader.List(ctx, asked)
	}
	if err != nil {
		return nil, err
	}
	l := listing{Query: q, after: string(at.After), limit: cmp.Or(q.Limit, bucket.MaxPage), items: map[string]*item{}}
	if page.NextToken != "" {
		l.end, l.bounded = lastName(page), true
	}
	doubtful := v.q.layOver(&l, page)
	err = v.dropEmptied(ctx, &l, doubtful)
	if err != nil {
		return nil, err
	}
	return l.page(page, at), nil
}

func lastName(p *bucket.Page) (last string) {
	if len(p.Objects) > 0 {
		last = p.Objects[len(p.Objects)-1].Name
	}
	if len(p.Prefixes) > 0 {
		last = max(last, p.Prefixes[len(p.Prefixes)-1])
	}
	return last
}

// listing is one page in the making. It covers the names after one and, if it is bounded, up to end.
type listing struct {
	bucket.Query
	after, end string
	bounded    bool
	cut        bool // end is not that of the bucket's page
	// queuedLater means that the queue has names after end. The bucket's token may lead past one that is stored meanwhile.
	queuedLater bool
	limit       int
	items       map[string]*item
}

func (l *listing) item(name string) *item {
	if l.items[name] == nil {
		l.items[name] = &item{name: name}
	}
	return l.items[name]
}

// layOver fills l from the bucket's page and the queue. It returns the prefixes from which the queue removes names, and adds none.
func (q *Queue) layOver(l *listing, page *bucket.Page) (doubtful []string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	isNew := func(name string) bool { return name > l.after }
	for i := range page.Objects {
		if o := &page.Objects[i]; isNew(o.Name) && q.names.find(o.Name).shown() == nil {
			l.item(o.Name).object = o
		}
	}
	for _, prefix := range page.Prefixes {
		switch {
		case !isNew(prefix), q.names.find(prefix + folderMark).hides():
			continue
		case !q.Capabilities().Folders && q.names.anyUnder(prefix, (*slot).hides) && !q.names.anyUnder(prefix, (*slot).present):
			doubtful = append(doubtful, prefix)
		}
		l.item(prefix).isPrefix = true
	}
	q.addPresent(l)
	for range q.names.under(l.Prefix, l.end+"\x00") {
		l.queuedLater = true
		break
	}
	return doubtful
}

// addPresent adds the names that the queue has made, and cuts l short if they are many. It requires q.mu.
func (q *Queue) addPresent(l *listing) {
	from, last := max(l.From, l.after), ""
	for added := 0; ; {
		s := q.nextPresent(l, from)
		if s == nil {
			return
		}
		name, isPrefix := l.nameOf(s.key)
		from = s.key + "\x00"
		if isPrefix {
			from = format.AfterDir(name)
		}
		switch {
		case l.bounded && name > l.end:
			return
		case name <= l.after, !isPrefix && strings.HasSuffix(s.key, folderMark):
			continue
		case added == l.limit:
			l.end, l.bounded, l.cut = last, true, true
			return
		}
		it := l.item(name)
		it.isPrefix = isPrefix
		if s.key == name {
			it.object = s.shown().object()
		}
		added, last = added+1, name
	}
}

// nextPresent returns nil if no further name is in the listing's range. It requires q.mu.
func (q *Queue) nextPresent(l *listing, from string) *slot {
	for s := range q.names.under(l.Prefix, from) {
		if name, _ := l.nameOf(s.key); l.Before != "" && s.key >= l.Before || l.bounded && name > l.end {
			return nil
		}
		if s.present() {
			return s
		}
	}
	return nil
}

// nameOf returns the name under which the listing shows a key.
func (l *listing) nameOf(key string) (name string, isPrefix bool) {
	slash := strings.IndexByte(key[len(l.Prefix):], '/')
	if !l.Shallow || slash < 0 {
		return key, false
	}
	return key[:len(l.Prefix)+slash+1], true
}

// dropEmptied leaves out the directories in which nothing will be left.
func (v view) dropEmptied(ctx context.Context, l *listing, doubtful []string) error {
	stays := make([]bool, len(doubtful))
	checks, ctx := errgroup.WithContext(ctx)
	checks.SetLimit(checksAtOnce)
	for i, prefix := range doubtful {
		checks.Go(func() error {
			for q := (bucket.Query{Prefix: prefix, Limit: 1}); ; {
				page, err := v.List(ctx, q)
				if err != nil {
					return err
				}
				stays[i], q.PageToken = len(page.Objects) > 0, page.NextToken
				if stays[i] || q.PageToken == "" {
					return nil
				}
			}
		})
	}
	err := checks.Wait()
	for i, prefix := range doubtful {
		if !stays[i] {
			delete(l.items, prefix)
		}
	}
	return err
}

// pastEnd returns the name at which the next page starts.
func (l *listing) pastEnd() string {
	if l.Shallow && l.end != l.Prefix && strings.HasSuffix(l.end, "/") {
		return format.AfterDir(l.end)
	}
	return l.end + "\x01"
}

// page takes the bucket's page, and the position at which that was asked for.
func (l *listing) page(remote *bucket.Page, at position) *bucket.Page {
	names := slices.Sorted(maps.Keys(l.items))
	if l.cut {
		names = names[:sort.Search(len(names), func(i int) bool { return names[i] > l.end })]
	}
	if len(names) > l.limit {
		names = names[:l.limit]
		l.end, l.cut = names[l.limit-1], true
	}
	page := &bucket.Page{FoldersCreated: remote.FoldersCreated}
	for _, name := range names {
		it := l.items[name]
		if it.object != nil {
			page.Objects = append(page.Objects, *it.object)
		}
		if it.isPrefix {
			page.Prefixes = append(page.Prefixes, name)
		}
	}
	next := position{Token: remote.NextToken, From: at.From, After: []byte(l.end), Wide: len(names) == 0}
	if l.cut || l.queuedLater {
		next.Token, next.From = "", []byte(l.pastEnd())
	}
	if l.cut || remote.NextToken != "" {
		token, _ := json.Marshal(next) // strings and bytes always encode
		page.NextToken = string(token)
	}
	return page
}
