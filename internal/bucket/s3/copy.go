package s3

import (
	"bytes"
	"cmp"
	"context"
	"crypto/md5"
	"errors"
	"fmt"
	"io"
	"maps"
	"strings"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/encoding/httpbinding"
	"github.com/cespare/xxhash/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

// copyPartSize is what a server copies well within the time after which a request counts as stalled.
const copyPartSize = 32 << 20

func (s *store) copySource(o *object) *string {
	return new(*s.onServer + "/" + httpbinding.EscapePath(o.Name, false))
}

// copy does without CopyObject, whose conditions on the destination most servers ignore.
func (s *store) copy(ctx context.Context, from *object, to destination) (*object, error) {
	if from.Size > smallBytes {
		return s.inParts(ctx, to, "", bucket.Content{Size: from.Size}, copyPartSize, func(ctx context.Context, m *multipart, p bucket.Part) error {
			return m.copyPart(ctx, from, p)
		})
	}
	content, err := s.readIntact(ctx, from)
	if err != nil {
		return nil, err
	}
	return s.write(ctx, to, bytes.NewReader(content), bucket.Content{Size: from.Size, CRC32C: checksum.Of(content)})
}

// readIntact is for content that is to replace its source. It is intact if the ETag is its MD5, as is usual, or if two downloads agree.
func (s *store) readIntact(ctx context.Context, o *object) ([]byte, error) {
	const downloads = 4
	var earlier []byte
	for range downloads {
		content, err := s.readAll(ctx, o)
		if errors.Is(err, bucket.ErrChecksum) {
			continue
		}
		if err != nil || bytes.Equal(content, earlier) || fmt.Sprintf("%x", md5.Sum(content)) == strings.Trim(o.etag, `"`) {
			return content, err
		}
		earlier = content
	}
	return nil, s.describe("read", o.Name, bucket.ErrChecksum)
}

func (s *store) readAll(ctx context.Context, o *object) ([]byte, error) {
	if o.Size == 0 {
		return nil, nil
	}
	body, err := s.Read(ctx, bucket.Range{Name: o.Name, VersionID: o.VersionID, Length: o.Size, ToEnd: true})
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

// prepareCopy returns the destination for a copy of from that is no easier to read.
func (s *store) prepareCopy(ctx context.Context, from *object, to bucket.Target) (destination, error) {
	to.KMSKey = from.KMSKey
	d, err := s.prepare(ctx, to)
	if from.KMSKey != "" || d.KMSKey == "" { // otherwise the mount's options, or the replaced object, ask for more than the source has
		d.encryption = cmp.Or(from.encryption, d.encryption)
	}
	return d, err
}

func (s *store) Copy(ctx context.Context, from bucket.Stored, _ io.ReaderAt, to string) (*bucket.Object, error) {
	source, err := s.expect(ctx, bucket.Ref{Name: from.Name, VersionID: from.VersionID})
	if err != nil {
		return nil, err
	}
	d, err := s.prepareCopy(ctx, source, format.Stamped(to, nil, time.Now()))
	if err != nil {
		return nil, err
	}
	o, err := s.copy(ctx, source, d)
	return o.public(), err
}

// Move deletes the source only once the copy is there. Repeated after a crash between the two, it finds its copy and goes on.
func (s *store) Move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	source, err := s.expect(ctx, bucket.Ref{Name: m.Name, VersionID: m.VersionID})
	if err != nil {
		return nil, err
	}
	target := format.Stamped(m.To, source.Metadata, source.Updated)
	metadata := target.Metadata
	target.IfVersion, target.Attrs = m.IfVersion, source.Attrs
	target.Metadata = metadata
	d, err := s.prepareCopy(ctx, source, target)
	d.writeID = fmt.Sprintf("%s.%x", m.Lineage(), source.AttrsID)
	var moved *object
	if err == nil {
		moved, err = s.copy(ctx, source, d)
	}
	if errors.Is(err, bucket.ErrPrecondition) {
		if live, _ := s.lookUp(ctx, m.To); d.made(live, source.Size) {
			moved, err = live, nil
			moved.Presumed = true
		}
	}
	if err != nil {
		return nil, err
	}
	// A source that another client has replaced meanwhile is that client's file.
	err = bucket.Unless(s.Delete(ctx, source.Ref()), bucket.ErrNotFound, bucket.ErrPrecondition)
	if err != nil {
		return nil, err
	}
	return moved.public(), nil
}

// Patch copies the object onto itself, since S3 cannot edit one. Repeated after that has changed the ETag, it finds its result.
func (s *store) Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
	err := s.checkConditions(ctx, p.Name)
	if err != nil {
		return nil, err
	}
	live, err := s.lookUp(ctx, p.Name)
	if err != nil {
		return nil, err
	}
	digest := xxhash.Sum64(fmt.Appendf(nil, "%d %q %v", p.VersionID, p.Remove, p.Applied(bucket.Attrs{})))
	writeID := fmt.Sprintf("%s.%x", live.Lineage, digest)
	if live.VersionID != p.VersionID {
		// s3fs keeps the write ID when it changes a file, but not the mtime.
		if live.writeID != writeID || !maps.Equal(toHeaders(p.Name, p.Applied(live.Attrs).Metadata), toHeaders(p.Name, live.Metadata)) {
			return nil, s.describe("change", p.Name, bucket.ErrPrecondition)
		}
		live.Presumed = true
		return live.public(), nil
	}
	d := s.destinationOf(bucket.Target{Name: p.Name, IfVersion: p.VersionID, Attrs: p.Applied(live.Attrs)})
	d.writeID = writeID

	d.replacing(live)
	var o *object
	if isSymlink(live.Metadata) || live.Size == 0 || live.Size > copyPartSize && s.server() != minIO || s.server() == seaweedFS {
		o, err = s.copy(ctx, live, d)
	} else {
		o, err = s.copyInPlace(ctx, live, d)
	}
	return o.public(), err
}

// copyInPlace can rely on the condition on its source, which is also its destination.
func (s *store) copyInPlace(ctx context.Context, live *object, d destination) (*object, error) {
	call := s.Writing(metrics.UpdateObject, d.Name)
	o, err := request.Do(ctx, call, func(ctx context.Context) (*object, error) {
		reply, err := s.api.CopyObject(ctx, &sdk.CopyObjectInput{
			Bucket: s.onServer, Key: &d.Name, CopySource: s.copySource(live), CopySourceIfMatch: &live.etag, IfMatch: &live.etag,
			MetadataDirective: types.MetadataDirectiveReplace,
			ContentType:       optional(d.ContentType), ContentEncoding: optional(d.ContentEncoding), ContentLanguage: optional(d.ContentLanguage),
			ContentDisposition: optional(d.ContentDisposition), CacheControl: optional(d.CacheControl), Metadata: d.headers(),
			StorageClass: types.StorageClass(d.StorageClass), ServerSideEncryption: d.encryption, SSEKMSKeyId: optional(d.KMSKey),
		}, s.inRegion, s.awaitingResult)
		if err == nil && reply.CopyObjectResult == nil {
			err = io.ErrUnexpectedEOF
		}
		if err != nil {
			return nil, s.failed(ctx, "update", d.Name, err)
		}
		return s.written(d, reply.CopyObjectResult.ETag, live.Size, reply.ResultMetadata), nil
	})
	return s.orOwn(ctx, call, d, live.Size, o, err)
}
