package s3

import (
	"context"
	"crypto/md5"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/middleware"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

// prepare gives a target its condition. Looking first also covers the servers on which If-Match passes for a missing object.
func (s *store) prepare(ctx context.Context, t bucket.Target) (d destination, err error) {
	d = s.destinationOf(t)
	err = s.checkConditions(ctx, t.Name)
	var live *object
	if err == nil && t.IfVersion != 0 {
		live, err = s.expect(ctx, bucket.Ref{Name: t.Name, VersionID: t.IfVersion})
	}
	if errors.Is(err, bucket.ErrNotFound) && t.IfVersion != 0 || live != nil && t.IfAttrs != 0 && t.IfAttrs != live.AttrsID {
		return d, s.describe("write", t.Name, bucket.ErrPrecondition)
	}
	d.replacing(live)
	return d, err
}

// write stores content whose size is known.
func (s *store) write(ctx context.Context, d destination, data io.ReaderAt, c bucket.Content) (*object, error) {
	if c.Size > bucket.MaxSend || isSymlink(d.Metadata) { // see looksLikeSymlink
		return s.writeInParts(ctx, d, data, c)
	}
	return s.put(ctx, d, data, c)
}

func (s *store) put(ctx context.Context, d destination, data io.ReaderAt, c bucket.Content) (*object, error) {
	if !s.takesCondition(d.Name) {
		d.ifMatch, d.ifNoneMatch = nil, nil
	}
	call := s.Writing(metrics.CreateObject, d.Name, slog.Int64("size", c.Size))
	o, err := request.SendIntact(ctx, call, data, func(ctx context.Context, data io.ReaderAt) (*object, error) {
		b, err := s.bodyOf(data, bucket.Part{Length: c.Size, CRC32C: c.CRC32C})
		if err != nil {
			return nil, err
		}
		reply, err := s.api.PutObject(ctx, &sdk.PutObjectInput{
			Bucket: s.onServer, Key: &d.Name, IfMatch: d.ifMatch, IfNoneMatch: d.ifNoneMatch,
			Body: b.reader, ContentLength: &c.Size, ChecksumCRC32C: b.crc32c, ContentMD5: b.md5,
			ContentType: optional(d.ContentType), ContentEncoding: optional(d.ContentEncoding), ContentLanguage: optional(d.ContentLanguage),
			ContentDisposition: optional(d.ContentDisposition), CacheControl: optional(d.CacheControl), Metadata: d.headers(),
			StorageClass: types.StorageClass(d.StorageClass), ServerSideEncryption: d.encryption, SSEKMSKeyId: optional(d.KMSKey),
		}, s.inRegion, unsignedBody)
		err = b.lent.Release(err)
		if err != nil {
			return nil, s.failed(ctx, "write", d.Name, err)
		}
		if aws.ToString(reply.ChecksumCRC32C) == *b.crc32c {
			s.checksCRC32C.Store(true)
		}
		return s.written(d, reply.ETag, c.Size, reply.ResultMetadata), nil
	})
	return s.orOwn(ctx, call, d, c.Size, o, err)
}

func (s *store) written(d destination, etag *string, size int64, reply middleware.Metadata) *object {
	now, known := awsmiddleware.GetServerTime(reply)
	if !known {
		now = time.Now()
	}
	o := newObject(d.Name, aws.ToString(etag), size, now, d.storedAttrs())
	o.setWriteID(d.writeID)
	s.remember(o, now)
	return o
}

// orOwn returns the outcome of a call that wrote d, or else the object that an attempt whose reply was lost has made.
func (s *store) orOwn(ctx context.Context, call *request.Call, d destination, size int64, o *object, refusal error) (*object, error) {
	if !call.MayBeOwn(refusal, bucket.ErrPrecondition, bucket.ErrNotFound) {
		return o, refusal
	}
	live, err := s.lookUp(ctx, d.Name)
	if bucket.Unless(err, bucket.ErrNotFound) != nil {
		return nil, err
	}
	if !d.made(live, size) {
		return nil, refusal
	}
	live.Presumed = true
	return live, nil
}

// body is what one request uploads.
type body struct {
	lent        *request.LentData
	reader      io.Reader
	crc32c, md5 *string
}

func (s *store) bodyOf(data io.ReaderAt, p bucket.Part) (body, error) {
	lent := request.Lend(data)
	b := body{lent: lent, reader: io.NewSectionReader(lent, p.Offset, p.Length), crc32c: crc32cText(p.CRC32C)}
	if s.checksCRC32C.Load() {
		return b, nil
	}
	digest := md5.New()
	sum, err := checksum.OfReader(io.TeeReader(io.NewSectionReader(lent, p.Offset, p.Length), digest))
	if err != nil {
		return b, lent.Release(err)
	}
	if sum != p.CRC32C {
		return b, fmt.Errorf("the data to send: %w", bucket.ErrChecksum)
	}
	b.md5 = new(base64.StdEncoding.EncodeToString(digest.Sum(nil)))
	return b, nil
}

func crc32cText(sum uint32) *string {
	return new(base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, sum)))
}

func (s *store) putEmpty(ctx context.Context, name string, metadata map[string]string) (bucket.VersionID, error) {
	o, err := format.PutText(ctx, s, name, "", metadata, time.Now())
	if err != nil {
		return 0, err
	}
	return o.VersionID, nil
}

// CheckCreate sends a wrong checksum, which the server looks at after the caller's rights.
func (s *store) CheckCreate(ctx context.Context, name string) error {
	temp, otherSum := bucket.NewTempName(name), md5.Sum(nil)
	d := s.destinationOf(bucket.Target{Name: temp})
	err := s.Writing(metrics.CreateObject, temp).Run(ctx, func(ctx context.Context) error {
		_, err := s.api.PutObject(ctx, &sdk.PutObjectInput{
			Bucket: s.onServer, Key: &temp, IfNoneMatch: new("*"), Body: strings.NewReader("?"), ContentMD5: new(base64.StdEncoding.EncodeToString(otherSum[:])),
			ServerSideEncryption: d.encryption, SSEKMSKeyId: optional(d.KMSKey),
		}, s.inRegion)
		return s.failed(ctx, "write", name, err)
	})
	if err == nil {
		s.temps.Remove(ctx, temp)
	}
	return bucket.Unless(err, bucket.ErrChecksum)
}
