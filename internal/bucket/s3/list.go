package s3

import (
	"cmp"
	"context"
	"encoding/xml"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

const (
	maxKeys = 1000
	// headsAtOnce is for the objects of one page.
	headsAtOnce = 64
)

// listReply is read here, since the library would drop the metadata that MinIO adds.
type listReply struct {
	IsTruncated                         bool
	NextContinuationToken, EncodingType string
	Contents                            []listedObject
	CommonPrefixes                      []struct{ Prefix string }
}

type listedObject struct {
	Key, ETag    string
	Size         int64
	LastModified time.Time
	UserMetadata *struct {
		Headers []struct {
			XMLName xml.Name
			Value   string `xml:",chardata"`
		} `xml:",any"`
	}
}

func (s *store) listOnce(ctx context.Context, in *sdk.ListObjectsV2Input, withMetadata bool) (*listReply, error) {
	in.Bucket, in.EncodingType = s.onServer, types.EncodingTypeUrl // XML cannot hold every character of a name
	return request.Do(ctx, s.Reading(metrics.ListObjects, *in.Prefix), func(ctx context.Context) (*listReply, error) {
		reply := new(listReply)
		_, err := s.api.ListObjectsV2(ctx, new(*in), s.inRegion, func(o *sdk.Options) {
			o.HTTPClient = s.decodingInto(reply)
			if withMetadata {
				o.APIOptions = append(o.APIOptions, askForMetadata)
			}
		})
		return reply, s.failed(ctx, "list", *in.Prefix, err)
	})
}

func (s *store) decodingInto(reply *listReply) smithyhttp.ClientDoFunc {
	return func(req *http.Request) (*http.Response, error) {
		res, err := s.send(req)
		if err != nil || res.StatusCode != http.StatusOK {
			return res, err
		}
		text, err := io.ReadAll(res.Body)
		_ = res.Body.Close()
		if err == nil {
			err = xml.Unmarshal(text, reply)
		}
		if err != nil {
			return nil, err
		}
		res.Body, res.ContentLength = http.NoBody, 0
		return res, nil
	}
}

func askForMetadata(stack *middleware.Stack) error {
	return stack.Build.Add(middleware.BuildMiddlewareFunc("AskForMetadata",
		func(ctx context.Context, in middleware.BuildInput, next middleware.BuildHandler) (middleware.BuildOutput, middleware.Metadata, error) {
			if req, ok := in.Request.(*smithyhttp.Request); ok {
				req.URL.RawQuery += "&metadata=true"
			}
			return next.HandleBuild(ctx, in)
		}), middleware.After)
}

// List's tokens hold the last name of the page before, so that it can check the order across pages.
func (s *store) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	token, reached, _ := strings.Cut(q.PageToken, "\x00")
	server := s.server()
	reply, err := s.listOn(ctx, server, q, token)
	if err == nil && server != s.server() {
		server = s.server()
		reply, err = s.listOn(ctx, server, q, token)
	}
	if err != nil {
		return nil, err
	}
	page, bare := s.pageOf(reply)
	if names := ends(page); len(names) > 0 {
		if slices.Min(names) < reached {
			return nil, s.describe("list", q.Prefix, errUnsorted)
		}
		reached = slices.Max(names)
	}
	if reply.IsTruncated && (q.Before == "" || reached < q.Before || server == seaweedFS) {
		page.NextToken = reply.NextContinuationToken + "\x00" + reached
	}
	if reply.IsTruncated && reply.NextContinuationToken == "" {
		return nil, s.describe("list", q.Prefix, bucket.Errorf(bucket.ErrInvalid, "the server does not know ListObjectsV2"))
	}
	outside := func(name string) bool { return name < q.From || q.Before != "" && name >= q.Before }
	page.Objects = slices.DeleteFunc(page.Objects, func(o bucket.Object) bool { return outside(o.Name) })
	page.Prefixes = slices.DeleteFunc(page.Prefixes, func(prefix string) bool { return outside(prefix) && !strings.HasPrefix(q.From, prefix) })
	return page, s.complete(ctx, page, bare)
}

// listOn returns all of SeaweedFS's pages as one, which can then be sorted, unless the query wants only a few names.
func (s *store) listOn(ctx context.Context, server serverKind, q bucket.Query, token string) (*listReply, error) {
	in := &sdk.ListObjectsV2Input{Prefix: &q.Prefix, ContinuationToken: optional(token), MaxKeys: new(int32(min(cmp.Or(q.Limit, maxKeys), maxKeys)))}
	if q.Shallow {
		in.Delimiter = new("/")
	}
	if start := justBefore(q.From); token == "" && start > q.Prefix && server != seaweedFS {
		in.StartAfter = &start
	}
	reply, err := s.listOnce(ctx, in, server == minIO)
	for err == nil && server == seaweedFS && q.Limit == 0 && reply.IsTruncated && reply.NextContinuationToken != "" {
		earlier := reply
		in.ContinuationToken = &earlier.NextContinuationToken
		reply, err = s.listOnce(ctx, in, false)
		if err == nil {
			reply.Contents, reply.CommonPrefixes = append(earlier.Contents, reply.Contents...), append(earlier.CommonPrefixes, reply.CommonPrefixes...)
		}
	}
	return reply, err
}

var errUnsorted = bucket.Errorf(bucket.ErrInvalid, "the server's listing is not sorted, and so could hide files")

// justBefore returns a name that sorts before name and after nearly all others that do, since a listing starts after its bound.
func justBefore(name string) string {
	last, size := utf8.DecodeLastRuneInString(name)
	rest := name[:len(name)-size]
	if last <= ' ' || last == utf8.RuneError || !utf8.ValidRune(last-1) {
		return rest
	}
	return rest + string(last-1) + string(utf8.MaxRune)
}

// ends returns the first and the last name of both of a page's slices.
func ends(page *bucket.Page) (names []string) {
	if n := len(page.Objects); n > 0 {
		names = append(names, page.Objects[0].Name, page.Objects[n-1].Name)
	}
	if n := len(page.Prefixes); n > 0 {
		names = append(names, page.Prefixes[0], page.Prefixes[n-1])
	}
	return names
}

// pageOf also returns the names whose metadata must be asked for.
func (s *store) pageOf(reply *listReply) (page *bucket.Page, bare map[string]bool) {
	decode := func(name string) string {
		decoded, err := url.QueryUnescape(name)
		if reply.EncodingType != string(types.EncodingTypeUrl) || err != nil {
			return name
		}
		return decoded
	}
	page, bare = &bucket.Page{Objects: make([]bucket.Object, 0, len(reply.Contents))}, map[string]bool{}
	for _, listed := range reply.Contents {
		name := decode(listed.Key)
		o := newObject(name, listed.ETag, listed.Size, listed.LastModified, bucket.Attrs{Metadata: fromHeaders(name, listed.headers())})
		if listed.UserMetadata == nil {
			o.AttrsID = 0
			if s.recall(o) || s.opts.ListMetadata || looksLikeSymlink(o) || inTempDir(name) {
				bare[name] = true
			}
		}
		page.Objects = append(page.Objects, o.Object)
	}
	for _, common := range reply.CommonPrefixes {
		page.Prefixes = append(page.Prefixes, decode(common.Prefix))
	}
	slices.SortFunc(page.Objects, byName)
	slices.Sort(page.Prefixes)
	return page, bare
}

func byName(a, b bucket.Object) int { return strings.Compare(a.Name, b.Name) }

func (l *listedObject) headers() (headers map[string]string) {
	if l.UserMetadata == nil {
		return nil
	}
	headers = map[string]string{}
	for _, h := range l.UserMetadata.Headers {
		if key, found := strings.CutPrefix(strings.ToLower(h.XMLName.Local), "x-amz-meta-"); found {
			headers[key] = h.Value
		}
	}
	return headers
}

// looksLikeSymlink knows Cistern's own by their ETag. Each is a multipart upload of one part, which hardly any tiny file is.
func looksLikeSymlink(o *object) bool {
	return o.Size <= format.MaxTarget && strings.HasSuffix(strings.Trim(o.etag, `"`), "-1")
}

// complete asks for the metadata of the bare objects and, with ListMetadata, for the placeholders of the directories.
// An object that may be listed but not read stays as it is.
func (s *store) complete(ctx context.Context, page *bucket.Page, bare map[string]bool) error {
	if s.opts.ListMetadata {
		for _, prefix := range page.Prefixes {
			page.Objects, bare[prefix] = append(page.Objects, bucket.Object{Name: prefix}), true
		}
		slices.SortFunc(page.Objects, byName)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(headsAtOnce)
	for i := range page.Objects {
		if o := &page.Objects[i]; bare[o.Name] {
			group.Go(func() error {
				live, err := s.Stat(ctx, o.Name)
				if err == nil {
					*o = *live
				} else if errors.Is(err, bucket.ErrNotFound) {
					o.VersionID = 0
				}
				return bucket.Unless(err, bucket.ErrNotFound, bucket.ErrPermission)
			})
		}
	}
	err := group.Wait()
	page.Objects = slices.DeleteFunc(page.Objects, func(o bucket.Object) bool { return o.VersionID == 0 })
	return err
}
