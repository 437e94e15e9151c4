package gcsclient

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// listedObject is a small part of the library's resource, and parses without temporary strings.
type listedObject struct {
	Name           string            `json:"name"`
	Size           int64             `json:"size,string"`
	Generation     int64             `json:"generation,string"`
	Metageneration bucket.VersionID  `json:"metageneration,string"`
	CRC32C         checksum          `json:"crc32c"`
	Updated        time.Time         `json:"updated"`
	Finalized      time.Time         `json:"timeFinalized"`
	Metadata       map[string]string `json:"metadata"`
}

type listReply struct {
	Items         []listedObject `json:"items"`
	Prefixes      []string       `json:"prefixes"`
	NextPageToken string         `json:"nextPageToken"`
}

func (h *handle) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	reply, err := h.fetchPage(ctx, q)
	if err != nil {
		return nil, h.failed(ctx, "list", q.Prefix, err)
	}
	page := &bucket.Page{
		Objects:   make([]bucket.Object, len(reply.Items)),
		Prefixes:  reply.Prefixes,
		NextToken: reply.NextPageToken,
	}
	for i, item := range reply.Items {
		page.Objects[i] = bucket.Object{
			Name:    item.Name,
			Version: h.version(item.Generation, item.Size, item.CRC32C, !item.Finalized.IsZero()),
			AttrsID: bucket.AttrsID(item.Metageneration),
			Updated: item.Updated,
			Attrs:   bucket.Attrs{Metadata: item.Metadata},
		}
	}
	return h.withFolderTimes(ctx, q.Prefix, inOrder(page), h.listFolders)
}

// inOrder is for emulators, which do not all keep the service's order. Sorting what is sorted takes one pass.
func inOrder(page *bucket.Page) *bucket.Page {
	slices.SortFunc(page.Objects, func(a, b bucket.Object) int { return strings.Compare(a.Name, b.Name) })
	slices.Sort(page.Prefixes)
	return page
}

func (h *handle) fetchPage(ctx context.Context, q bucket.Query) (*listReply, error) {
	fields := listedFields
	if h.zonal.Load() {
		fields += ",timeFinalized"
	}
	params := h.query("nextPageToken,prefixes,items(" + fields + ")")
	if q.Prefix != "" {
		params.Set("prefix", q.Prefix)
	}
	if q.PageToken != "" {
		params.Set("pageToken", q.PageToken)
	}
	if q.From != "" {
		params.Set("startOffset", q.From)
	}
	if q.Before != "" {
		params.Set("endOffset", q.Before)
	}
	// Unless asked for more, the service sends 1,000 names a page.
	params.Set("maxResults", strconv.Itoa(cmp.Or(q.Limit, bucket.MaxPage)))
	if q.Shallow {
		params.Set("delimiter", "/")
		params.Set("includeTrailingDelimiter", "true")
		if h.listsFolders() {
			params.Set("includeFoldersAsPrefixes", "true")
		}
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, h.listURL+"?"+params.Encode(), http.NoBody)
	if err != nil {
		return nil, err
	}
	res, err := h.http.Do(req)
	if err != nil {
		return nil, err
	}
	defer discard(res)
	reply := new(listReply)
	return reply, decodeReply(res, reply)
}
