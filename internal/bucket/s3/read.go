package s3

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// smallBytes is the most that is held in memory: to be checked before any of it is used, or to be sent again under another name.
const smallBytes = 1 << 20

func (s *store) Read(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	return s.Download(ctx, r, s.readOnce)
}

func (s *store) readOnce(ctx context.Context, r bucket.Range) (io.ReadCloser, error) {
	in := &sdk.GetObjectInput{Bucket: s.onServer, Key: &r.Name}
	whole := r.Offset == 0 && r.ToEnd && r.Length <= smallBytes
	if whole { // a reply has a checksum only without a range
		in.ChecksumMode = types.ChecksumModeEnabled
	} else {
		in.Range = new(fmt.Sprintf("bytes=%d-%d", r.Offset, r.Offset+r.Length-1))
	}
	reply, err := s.api.GetObject(ctx, in, s.inRegion)
	if err != nil {
		return nil, s.explainRange(ctx, r, s.failed(ctx, "read", r.Name, err))
	}
	err = s.checkReply(r, reply, whole)
	if err != nil {
		_ = reply.Body.Close()
		return nil, s.describe("read", r.Name, err)
	}
	body := &download{ReadCloser: reply.Body, ctx: ctx, store: s, name: r.Name}
	if !whole {
		return body, nil
	}
	defer body.Close()
	content := bytes.NewBuffer(make([]byte, 0, r.Length+bytes.MinRead))
	_, err = content.ReadFrom(body) // the library compares the checksum at the end
	return io.NopCloser(content), err
}

// explainRange tells a range past the end from a version that a shorter one has replaced.
func (s *store) explainRange(ctx context.Context, r bucket.Range, refusal error) error {
	if !errors.Is(refusal, bucket.ErrInvalid) {
		return refusal
	}
	reply, err := s.api.HeadObject(ctx, &sdk.HeadObjectInput{Bucket: s.onServer, Key: &r.Name}, s.inRegion)
	if err != nil {
		return s.failed(ctx, "read", r.Name, err)
	}
	if described(r.Name, reply).VersionID != r.VersionID {
		return s.describe("read", r.Name, errReplaced)
	}
	return refusal
}

var errReplaced = bucket.Errorf(bucket.ErrNotFound, "that version has been replaced")

// checkReply pins the version, on a server that would ignore If-Match too.
func (s *store) checkReply(r bucket.Range, reply *sdk.GetObjectOutput, whole bool) error {
	if versionOf(aws.ToString(reply.ETag), fromHeaders(r.Name, reply.Metadata)) != r.VersionID {
		return errReplaced
	}
	starts := whole || strings.HasPrefix(aws.ToString(reply.ContentRange), fmt.Sprintf("bytes %d-", r.Offset)) || r.Offset == 0 && reply.ContentRange == nil
	if !starts || aws.ToInt64(reply.ContentLength) != r.Length {
		return r.NotInReply()
	}
	return nil
}

// download classifies the errors of a body.
type download struct {
	io.ReadCloser
	ctx   context.Context
	store *store
	name  string
}

func (d *download) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	bucket.ReportProgress(d.ctx)
	switch {
	case err == nil, errors.Is(err, io.EOF):
		return n, err
	case strings.Contains(err.Error(), "checksum did not match"): // the library does not export its type
		return n, d.store.describe("read", d.name, bucket.ErrChecksum)
	}
	return n, d.store.failed(d.ctx, "read", d.name, err)
}
