package gcsclient

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

// maxFolderPage is the service's limit.
const maxFolderPage = 1000

// protocol sends the requests to one bucket, over HTTP or over gRPC. It neither checks names nor classifies errors.
type protocol interface {
	layout(ctx context.Context, prefix string) (gcs.Layout, error)
	retains(ctx context.Context) (bool, error)
	// hasPermission reports whether the caller has a permission on the whole bucket.
	hasPermission(ctx context.Context, permission string) (bool, error)

	stat(ctx context.Context, name string) (*bucket.Object, error)
	list(ctx context.Context, q bucket.Query) (*bucket.Page, error)
	// read returns a body that starts at r.Offset. It may end before or after the range does.
	read(ctx context.Context, r bucket.Range) (io.ReadCloser, error)
	// measure finds the size of a generation by reading its last byte.
	measure(ctx context.Context, name string, generation bucket.VersionID) (int64, error)

	put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error)
	startUpload(ctx context.Context, t bucket.Target) (session, error)
	compose(ctx context.Context, t bucket.Target, sources []bucket.Ref) (*bucket.Object, error)
	patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error)
	move(ctx context.Context, m bucket.Move) (*bucket.Object, error)
	// delete gives the generation as a precondition. For a disposable object it names it too, which bypasses versioning.
	delete(ctx context.Context, r bucket.Ref) error

	statFolder(ctx context.Context, name string) (created time.Time, err error)
	// listFolders adds one page of the folders that q names to created, and returns the next page's token.
	listFolders(ctx context.Context, q bucket.Query, created map[string]time.Time) (next string, err error)
	// createFolder also creates missing parents, as writing an object does.
	createFolder(ctx context.Context, name string) error
	deleteFolder(ctx context.Context, name string) error
	renameFolder(ctx context.Context, from, to string) (operation, error)
	poll(ctx context.Context, operationName string) (operation, error)
}

// handle implements gcs.API for one bucket. It does all that the two protocols have in common.
type handle struct {
	*bucketInfo
	via  protocol
	xml  *httpProtocol // for multipart uploads; nil if they are not allowed
	dial func() (*channel, error)
}

// checkName refuses the names that would not arrive as they are: in a URL the first three
// address something else, and JSON would repair the last into another name.
func checkName(name string) error {
	if name == "" || name == "." || name == ".." || !utf8.ValidString(name) {
		return bucket.Errorf(bucket.ErrInvalid, "%q is not a valid object name", name)
	}
	return nil
}

// attempt calls send if the name is valid, and classifies the error.
func attempt[T any](ctx context.Context, h *handle, verb, name string, send func() (T, error)) (result T, err error) {
	err = checkName(name)
	if err == nil {
		result, err = send()
	}
	return result, h.failed(ctx, verb, name, err)
}

// run is attempt for a call without a result.
func (h *handle) run(ctx context.Context, verb, name string, send func() error) error {
	_, err := attempt(ctx, h, verb, name, func() (struct{}, error) { return struct{}{}, send() })
	return err
}

// write is attempt for a call that makes an object, which must have the content want.
func (h *handle) write(ctx context.Context, verb, name string, want bucket.Content, send func() (*bucket.Object, error)) (*bucket.Object, error) {
	o, err := attempt(ctx, h, verb, name, send)
	if err != nil {
		return nil, err
	}
	if o.Size != want.Size || o.HasCRC32C() && o.Checksum != want.CRC32C {
		return nil, h.describe(verb, name, bucket.Errorf(bucket.ErrChecksum, "%v: generation %d has %d bytes with CRC32C %08x, not %d with %08x",
			bucket.ErrChecksum, o.VersionID, o.Size, o.Checksum, want.Size, want.CRC32C))
	}
	return o, nil
}

// Stat corrects the size of an unfinalized object, which may lag behind what a reader can get.
func (h *handle) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	if checkName(name) != nil {
		return nil, h.describe("stat", name, bucket.ErrNotFound)
	}
	o, err := h.via.stat(ctx, name)
	if err != nil || !o.Appendable {
		return o, h.failed(ctx, "stat", name, err)
	}
	size, err := h.via.measure(ctx, name, o.VersionID)
	if errors.Is(classify(ctx, err), bucket.ErrNotFound) { // The generation is gone, but the name may have another.
		err = bucket.Errorf(bucket.ErrNotApplied, "the object changed while it was measured")
	}
	if err != nil {
		return nil, h.failed(ctx, "stat", name, err)
	}
	o.Size = max(o.Size, size)
	return o, nil
}

func (h *handle) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	q.Limit = cmp.Or(q.Limit, bucket.MaxPage) // The service's default is only 1,000.
	page, err := h.via.list(ctx, q)
	if err != nil {
		return nil, h.failed(ctx, "list", q.Prefix, err)
	}
	// Some emulators do not keep the service's order. Sorting what is already sorted takes one pass.
	slices.SortFunc(page.Objects, func(a, b bucket.Object) int { return strings.Compare(a.Name, b.Name) })
	slices.Sort(page.Prefixes)
	if h.hierarchical.Load() && len(page.Prefixes) > 0 {
		page.FoldersCreated, err = h.folderTimes(ctx, q.Prefix, page.Prefixes)
	}
	if bucket.Unless(err, bucket.ErrPermission) != nil { // A role may allow listing objects alone.
		return nil, err
	}
	return page, nil
}

// folderTimes returns when the folders were created, which a listing of objects does not say.
func (h *handle) folderTimes(ctx context.Context, prefix string, folders []string) (created map[string]time.Time, err error) {
	before := format.AfterDir(folders[len(folders)-1])
	q := bucket.Query{Prefix: prefix, From: folders[0], Before: before, Limit: maxFolderPage}
	created = map[string]time.Time{}
	for {
		bucket.ReportProgress(ctx)
		q.PageToken, err = h.via.listFolders(ctx, q, created)
		if err != nil || q.PageToken == "" {
			return created, h.failed(ctx, "list folders", prefix, err)
		}
	}
}

func (h *handle) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	body, err := attempt(ctx, h, "read", r.Name, func() (io.ReadCloser, error) { return h.via.read(ctx, r) })
	if err != nil {
		return nil, err
	}
	return &download{ReadCloser: body, ctx: ctx, handle: h, name: r.Name, left: r.Length}, nil
}

func (h *handle) Retains(ctx context.Context) (bool, error) {
	retains, err := h.via.retains(ctx)
	return retains, h.failed(ctx, "describe", "", err)
}

func (h *handle) Put(ctx context.Context, t bucket.Target, data io.ReaderAt, c bucket.Content) (*bucket.Object, error) {
	return h.write(ctx, "write", t.Name, c, func() (*bucket.Object, error) {
		body := request.Lend(data)
		o, err := h.via.put(ctx, t, body, c)
		return o, body.Release(err)
	})
}

func (h *handle) StartUpload(ctx context.Context, t bucket.Target) (gcs.Resumable, error) {
	s, err := attempt(ctx, h, "start upload of", t.Name, func() (session, error) { return h.via.startUpload(ctx, t) })
	if err != nil {
		return nil, err
	}
	return &upload{handle: h, name: t.Name, session: s}, nil
}

func (h *handle) Compose(ctx context.Context, t bucket.Target, sources []bucket.Ref, c bucket.Content) (*bucket.Object, error) {
	return h.write(ctx, "compose", t.Name, c, func() (*bucket.Object, error) { return h.via.compose(ctx, t, sources) })
}

// Append always uses gRPC, since the HTTP APIs have no such call.
func (h *handle) Append(t bucket.Target, from bucket.Version) bucket.Appender {
	ch, err := h.dial()
	if err != nil {
		return &appender{failure: err}
	}
	rpc := ch.open(h.bucketInfo)
	return &appender{handle: &handle{h.bucketInfo, rpc, h.xml, h.dial}, rpc: rpc, target: t, held: from, sent: from.Size}
}

func (h *handle) Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
	return attempt(ctx, h, "update", p.Name, func() (*bucket.Object, error) { return h.via.patch(ctx, p) })
}

func (h *handle) Move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	if err := checkName(m.To); err != nil {
		return nil, h.describe("move", m.Name, err)
	}
	o, err := attempt(ctx, h, "move", m.Name, func() (*bucket.Object, error) { return h.via.move(ctx, m) })
	if err == nil {
		o.Version = m.Becomes(o.Version)
	}
	return o, err
}

func (h *handle) Delete(ctx context.Context, r bucket.Ref) error {
	return h.run(ctx, "delete", r.Name, func() error { return h.via.delete(ctx, r) })
}

func (h *handle) StatFolder(ctx context.Context, name string) (time.Time, error) {
	if checkName(name) != nil {
		return time.Time{}, h.describe("stat folder", name, bucket.ErrNotFound)
	}
	created, err := h.via.statFolder(ctx, name)
	return created, h.failed(ctx, "stat folder", name, err)
}

func (h *handle) CreateFolder(ctx context.Context, name string) error {
	return h.run(ctx, "create folder", name, func() error { return h.via.createFolder(ctx, name) })
}

func (h *handle) DeleteFolder(ctx context.Context, name string) error {
	err := h.run(ctx, "delete folder", name, func() error { return h.via.deleteFolder(ctx, name) })
	if errors.Is(err, bucket.ErrPrecondition) { // The request's only precondition is that the folder be empty.
		return h.describe("delete folder", name, bucket.ErrNotEmpty)
	}
	return err
}

func (h *handle) RenameFolder(ctx context.Context, from, to string) error {
	if err := checkName(to); err != nil {
		return h.describe("rename folder", from, err)
	}
	op, err := attempt(ctx, h, "rename folder", from, func() (operation, error) { return h.via.renameFolder(ctx, from, to) })
	if err != nil {
		return err
	}
	return h.failed(ctx, "rename folder", from, h.await(ctx, op))
}
