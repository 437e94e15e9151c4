package gcsclient

import (
	"context"
	"errors"
	"strings"
	"time"

	"cloud.google.com/go/storage/control/apiv2/controlpb"
	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// maxFolderPage is the service's limit.
const maxFolderPage = 1000

// folderLister adds one page of the folders that q names to created, and returns the next page's token.
type folderLister func(ctx context.Context, q bucket.Query, created map[string]time.Time) (next string, err error)

// withFolderTimes completes a page of a hierarchical bucket, since a listing of objects gives only the names of folders.
func (p *place) withFolderTimes(ctx context.Context, prefix string, page *bucket.Page, list folderLister) (*bucket.Page, error) {
	if !p.hierarchical.Load() || len(page.Prefixes) == 0 {
		return page, nil
	}
	// "0" comes after "/", so the range ends with the last folder and what is in it.
	last := page.Prefixes[len(page.Prefixes)-1]
	q := bucket.Query{Prefix: prefix, From: page.Prefixes[0], Before: last[:len(last)-1] + "0"}
	page.FoldersCreated = map[string]time.Time{}
	for {
		bucket.ReportProgress(ctx)
		next, err := list(ctx, q, page.FoldersCreated)
		err = p.failed(ctx, "list folders", prefix, err)
		switch {
		case errors.Is(err, bucket.ErrPermission): // a role may allow listing objects alone
			return page, nil
		case err != nil:
			return nil, err
		case next == "":
			return page, nil
		}
		q.PageToken = next
	}
}

func (h *handle) listFolders(ctx context.Context, q bucket.Query, created map[string]time.Time) (next string, err error) {
	call := h.api.Folders.List(h.name).Prefix(q.Prefix).Delimiter("/").StartOffset(q.From).EndOffset(q.Before).PageSize(maxFolderPage)
	reply, err := call.PageToken(q.PageToken).Context(ctx).Do(h.callOptions...)
	if err != nil {
		return "", err
	}
	for _, folder := range reply.Items {
		created[folder.Name] = createTime(folder)
	}
	return reply.NextPageToken, nil
}

// createTime is zero if the reply has none.
func createTime(folder *raw.Folder) time.Time {
	created, _ := time.Parse(time.RFC3339Nano, folder.CreateTime)
	return created
}

func (h *rpcHandle) listFolders(ctx context.Context, q bucket.Query, created map[string]time.Time) (next string, err error) {
	reply, err := h.controlAPI().ListFolders(h.routed(ctx), &controlpb.ListFoldersRequest{
		Parent: h.path, Prefix: q.Prefix, Delimiter: "/", LexicographicStart: q.From, LexicographicEnd: q.Before, PageSize: maxFolderPage, PageToken: q.PageToken,
	})
	for _, folder := range reply.GetFolders() {
		created[strings.TrimPrefix(folder.GetName(), h.folderPath(""))] = rpcCreateTime(folder)
	}
	return reply.GetNextPageToken(), err
}

// rpcCreateTime is zero if the reply has none.
func rpcCreateTime(folder *controlpb.Folder) time.Time {
	if folder.GetCreateTime() == nil {
		return time.Time{}
	}
	return folder.GetCreateTime().AsTime()
}
