// Package pager reads a listing page by page and in order. Once the listing proves long, it asks for
// several ranges of names at once, since the pages of one range can only come one after another.
//
// Locks: none. A Pager is used by one goroutine at a time, and its requests reply over channels.
package pager

import (
	"context"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// maxRanges bounds the requests under way, and so the pages in memory.
	maxRanges = 16
	// serialPages are read one after another: many readers stop early, and most listings end soon.
	serialPages = 2
)

// Page is a part of a listing. It may be empty.
type Page struct {
	Objects  []bucket.Object
	Prefixes []string
	// FoldersCreated is as in bucket.Page.
	FoldersCreated map[string]time.Time
	Reached        string // This is the greatest name so far.
	Last           bool
	AskedAt        int64 // The clock had this value just before the request was sent.
}

// Pager is one pass over a listing.
type Pager struct {
	bucket  bucket.Reader
	clock   func() int64
	ranges  []*nameRange // These ranges are left, in order.
	reached string
	pages   int // This many full pages have been read.
	width   int // This many ranges may be read at once.
}

// nameRange is a query with its next page, which may be on its way.
type nameRange struct {
	query   bucket.Query
	askedAt int64
	result  chan result // It is nil until the request is sent.
}

type result struct {
	page *bucket.Page
	err  error
}

// New returns a Pager for q, which sends no request before Next. The clock stamps each request.
func New(b bucket.Reader, q bucket.Query, clock func() int64) *Pager {
	return &Pager{bucket: b, clock: clock, ranges: []*nameRange{{query: q}}, width: 1}
}

// Next returns the next page. After an error it can be called again. Every call must have the same
// ctx, whose end also ends the requests that were sent ahead.
func (p *Pager) Next(ctx context.Context) (Page, error) {
	for _, r := range p.ranges {
		p.send(ctx, r)
	}
	first := p.ranges[0]
	got := <-first.result
	first.result = nil
	if got.err != nil {
		return Page{}, got.err
	}
	page := p.withoutRepeats(got.page)
	page.AskedAt = first.askedAt
	first.query.PageToken = got.page.NextToken
	if first.query.PageToken == "" {
		p.ranges = p.ranges[1:]
	} else {
		p.split(page)
	}
	page.Last = len(p.ranges) == 0
	return page, nil
}

func (p *Pager) send(ctx context.Context, r *nameRange) {
	if r.result != nil {
		return
	}
	r.result, r.askedAt = make(chan result, 1), p.clock()
	go func(q bucket.Query, to chan<- result) {
		page, err := p.bucket.List(ctx, q)
		to <- result{page, err}
	}(r.query, r.result)
}

// withoutRepeats drops what an earlier page had: a range starts at a name that has been seen, and a
// prefix can reach into two ranges.
func (p *Pager) withoutRepeats(got *bucket.Page) Page {
	page := Page{Objects: got.Objects, Prefixes: got.Prefixes, FoldersCreated: got.FoldersCreated}
	for len(page.Objects) > 0 && page.Objects[0].Name <= p.reached {
		page.Objects = page.Objects[1:]
	}
	for len(page.Prefixes) > 0 && page.Prefixes[0] <= p.reached {
		page.Prefixes = page.Prefixes[1:]
	}
	if n := len(page.Objects); n > 0 {
		p.reached = page.Objects[n-1].Name
	}
	if n := len(page.Prefixes); n > 0 {
		p.reached = max(p.reached, page.Prefixes[n-1])
	}
	page.Reached = p.reached
	return page
}

// split cuts what is left of the first range into ranges of about a page each. The width doubles
// each time, so wrong guesses cost at most about as many requests as the listing has needed.
func (p *Pager) split(sample Page) {
	if len(sample.Objects)+len(sample.Prefixes) < minSample {
		return
	}
	p.pages++
	if p.pages < serialPages {
		return
	}
	p.width = min(max(2*p.width, 4), maxRanges)
	whole := p.ranges[0].query
	cuts := extrapolate(sortedNames(sample), p.width-len(p.ranges))
	cuts = slices.DeleteFunc(cuts, func(cut string) bool { return whole.Before != "" && cut >= whole.Before })
	if len(cuts) == 0 {
		return
	}
	var parts []*nameRange
	q := whole
	q.From, q.PageToken = p.reached, ""
	for _, cut := range append(cuts, whole.Before) {
		q.Before = cut
		parts = append(parts, &nameRange{query: q})
		q.From = cut
	}
	p.ranges = slices.Replace(p.ranges, 0, 1, parts...)
}

func sortedNames(page Page) []string {
	names := slices.Clone(page.Prefixes)
	for i := range page.Objects {
		names = append(names, page.Objects[i].Name)
	}
	slices.Sort(names)
	return names
}
