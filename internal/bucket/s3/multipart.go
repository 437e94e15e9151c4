package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"golang.org/x/sync/errgroup"

	"github.com/aws/smithy-go"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

const (
	maxParts = 10000
	// partsAtOnce is for content that is sent or copied at its commit.
	partsAtOnce = 16
)

// errSpent follows a race with another write, after which Amazon wants the upload to start again.
var errSpent = bucket.Errorf(bucket.ErrNotFound, "another write to that name has ended the upload")

// multipart is one multipart upload. It fixes the object's name and attributes at its start, and its condition at its end.
type multipart struct {
	*store
	to        destination
	id        *string
	marked    string // the temporary name that its marker goes by, or ""
	completed bool

	mu    sync.Mutex
	parts map[int]heldPart
}

type heldPart struct {
	bucket.Part
	etag, crc32c *string
}

// begin takes types.ChecksumAlgorithmCrc32c for parts that are sent, and none for those that are copied.
func (s *store) begin(ctx context.Context, d destination, algorithm types.ChecksumAlgorithm) (*multipart, error) {
	m := &multipart{store: s, to: d, parts: map[int]heldPart{}}
	err := s.Writing(metrics.CreateObjectChunkWriter, d.Name).Run(ctx, func(ctx context.Context) error {
		reply, err := s.api.CreateMultipartUpload(ctx, &sdk.CreateMultipartUploadInput{
			Bucket: s.onServer, Key: &d.Name, ChecksumAlgorithm: algorithm,
			ContentType: optional(d.ContentType), ContentEncoding: optional(d.ContentEncoding), ContentLanguage: optional(d.ContentLanguage),
			ContentDisposition: optional(d.ContentDisposition), CacheControl: optional(d.CacheControl), Metadata: d.headers(),
			StorageClass: types.StorageClass(d.StorageClass), ServerSideEncryption: d.encryption, SSEKMSKeyId: optional(d.KMSKey),
		}, s.inRegion)
		if err == nil {
			m.id = reply.UploadId
		}
		return s.failed(ctx, "begin to write", d.Name, err)
	})
	return m, err
}

// mark lets another mount abort the upload after a crash. A role may have no right to the markers, and the upload goes on without.
func (m *multipart) mark(ctx context.Context) {
	m.marked = bucket.NewTempName(m.to.Name)
	_ = m.temps.MarkUpload(ctx, bucket.Multipart{Name: m.marked, ID: *m.id})
}

func (s *store) abortMarked(ctx context.Context, u bucket.Multipart) error {
	return s.abort(ctx, bucket.FileOfTemp(u.Name), &u.ID)
}

func (s *store) abort(ctx context.Context, name string, id *string) error {
	return s.Writing(metrics.CancelUpload, name).Run(ctx, func(ctx context.Context) error {
		_, err := s.api.AbortMultipartUpload(ctx, &sdk.AbortMultipartUploadInput{Bucket: s.onServer, Key: &name, UploadId: id}, s.inRegion)
		return s.failed(ctx, "abort the upload of", name, err)
	})
}

func (m *multipart) close(ctx context.Context) {
	switch {
	case m.marked == "" && !m.completed:
		_ = m.abort(ctx, m.to.Name, m.id) // it holds little
	case m.marked == "":
	case m.completed:
		m.temps.Moved(ctx, m.marked)
	default:
		m.temps.Remove(ctx, m.marked)
	}
}

func partNumber(p bucket.Part) *int32 { return new(int32(p.Index + 1)) }

func (m *multipart) hold(p heldPart) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.parts[p.Index] = p
}

func (m *multipart) sendPart(ctx context.Context, data io.ReaderAt, p bucket.Part) error {
	call := m.Writing(metrics.UploadPart, m.to.Name, slog.Int("part", p.Index))
	held, err := request.SendIntact(ctx, call, data, func(ctx context.Context, data io.ReaderAt) (heldPart, error) {
		b, err := m.bodyOf(data, p)
		if err != nil {
			return heldPart{}, err
		}
		reply, err := m.api.UploadPart(ctx, &sdk.UploadPartInput{
			Bucket: m.onServer, Key: &m.to.Name, UploadId: m.id, PartNumber: partNumber(p),
			Body: b.reader, ContentLength: &p.Length, ChecksumCRC32C: b.crc32c, ContentMD5: b.md5,
		}, m.inRegion, unsignedBody)
		err = b.lent.Release(err)
		if err != nil {
			return heldPart{}, m.failed(ctx, "write", m.to.Name, err)
		}
		return heldPart{p, reply.ETag, b.crc32c}, nil
	})
	if err == nil {
		m.hold(held)
	}
	return err
}

func (m *multipart) copyPart(ctx context.Context, from *object, p bucket.Part) error {
	if m.server() != seaweedFS {
		return m.copyPartIf(ctx, from, p, &from.etag)
	}
	err := m.copyPartIf(ctx, from, p, nil)
	if err == nil { // nothing is published before every part has passed this check
		_, err = m.expect(ctx, from.Ref())
	}
	return err
}

func (m *multipart) copyPartIf(ctx context.Context, from *object, p bucket.Part, condition *string) error {
	return m.Writing(metrics.UploadPart, m.to.Name, slog.Int("part", p.Index)).Run(ctx, func(ctx context.Context) error {
		reply, err := m.api.UploadPartCopy(ctx, &sdk.UploadPartCopyInput{
			Bucket: m.onServer, Key: &m.to.Name, UploadId: m.id, PartNumber: partNumber(p),
			CopySource: m.copySource(from), CopySourceIfMatch: condition, CopySourceRange: copyRange(p, from),
		}, m.inRegion, m.awaitingResult)
		if err == nil && reply.CopyPartResult == nil {
			err = io.ErrUnexpectedEOF
		}
		if err == nil {
			m.hold(heldPart{Part: p, etag: reply.CopyPartResult.ETag})
		}
		return m.failed(ctx, "copy", from.Name, err)
	})
}

// copyRange is nil for a whole object, since S3 takes no range of a small one.
func copyRange(p bucket.Part, from *object) *string {
	if p.Length == from.Size {
		return nil
	}
	return new(fmt.Sprintf("bytes=%d-%d", p.Offset, p.Offset+p.Length-1))
}

// heldUpTo returns the parts that make up the first size bytes, and their checksum. Those after them were cut off.
func (m *multipart) heldUpTo(size int64) (parts []types.CompletedPart, held bucket.Content) {
	for p, found := m.parts[0]; found && held.Size < size; p, found = m.parts[len(parts)] {
		parts = append(parts, types.CompletedPart{PartNumber: partNumber(p.Part), ETag: p.etag, ChecksumCRC32C: p.crc32c})
		held = bucket.Content{Size: held.Size + p.Length, CRC32C: checksum.Join(held.CRC32C, p.CRC32C, p.Length)}
	}
	return parts, held
}

// complete publishes the parts if they are the content c. Copied parts have the checksum 0, and so does their whole.
func (m *multipart) complete(ctx context.Context, c bucket.Content) (*object, error) {
	parts, held := m.heldUpTo(c.Size)
	if held != c {
		return nil, m.describe("write", m.to.Name, bucket.ErrChecksum)
	}
	call := m.Writing(metrics.CompleteUpload, m.to.Name, slog.Int("parts", len(parts)))
	o, err := request.Do(ctx, call, func(ctx context.Context) (*object, error) {
		reply, err := m.api.CompleteMultipartUpload(ctx, &sdk.CompleteMultipartUploadInput{
			Bucket: m.onServer, Key: &m.to.Name, UploadId: m.id, IfMatch: m.to.ifMatch, IfNoneMatch: m.to.ifNoneMatch,
			MultipartUpload: &types.CompletedMultipartUpload{Parts: parts},
		}, m.inRegion, m.awaitingResult)
		if refusal, ok := errors.AsType[smithy.APIError](err); ok && refusal.ErrorCode() == "ConditionalRequestConflict" {
			return nil, m.describe("write", m.to.Name, errSpent)
		}
		if err == nil && aws.ToString(reply.ETag) == "" {
			err = io.ErrUnexpectedEOF
		}
		if err != nil {
			return nil, m.failed(ctx, "write", m.to.Name, err)
		}
		return m.written(m.to, reply.ETag, c.Size, reply.ResultMetadata), nil
	})
	o, err = m.orOwn(ctx, call, m.to, c.Size, o, err)
	m.completed = err == nil
	return o, err
}

// inParts makes an object from parts of one size, which some servers require. fill has the server hold a part.
func (s *store) inParts(ctx context.Context, d destination, algorithm types.ChecksumAlgorithm, c bucket.Content, least int64,
	fill func(context.Context, *multipart, bucket.Part) error,
) (*object, error) {
	m, err := s.begin(ctx, d, algorithm)
	if err != nil {
		return nil, err
	}
	defer cleanUp(ctx, m.close)
	if c.Size > smallBytes {
		m.mark(ctx)
	}
	group, filling := errgroup.WithContext(ctx)
	group.SetLimit(partsAtOnce)
	length := max(least, c.Size/maxParts+1)
	for off := int64(0); off < c.Size && filling.Err() == nil; off += length {
		p := bucket.Part{Index: int(off / length), Offset: off, Length: min(length, c.Size-off)}
		group.Go(func() error { return fill(filling, m, p) })
	}
	err = cmp.Or(group.Wait(), context.Cause(ctx))
	if err != nil {
		return nil, err
	}
	return m.complete(ctx, c)
}

func (s *store) writeInParts(ctx context.Context, d destination, data io.ReaderAt, c bucket.Content) (*object, error) {
	return s.inParts(ctx, d, types.ChecksumAlgorithmCrc32c, c, bucket.PartSize, func(ctx context.Context, m *multipart, p bucket.Part) (err error) {
		p.CRC32C, err = checksum.OfReader(io.NewSectionReader(data, p.Offset, p.Length))
		if err != nil {
			return err
		}
		return m.sendPart(ctx, data, p)
	})
}
