package s3

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/cespare/xxhash/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// object is a bucket.Object, with what a condition needs.
type object struct {
	bucket.Object
	etag       string
	serverID   string // the version's ID in a bucket with versioning
	writeID    string
	encryption types.ServerSideEncryption
}

// versionOf gives a symlink another ID than the file that a listing without metadata shows in its place. So that
// file is found to be gone, and nobody reads a target as if it were content.
func versionOf(etag string, metadata map[string]string) bucket.VersionID {
	text := strings.Trim(etag, `"`)
	if isSymlink(metadata) {
		text += "\x00"
	}
	return bucket.VersionID(max(xxhash.Sum64String(text)>>1, 1))
}

func attrsID(metadata map[string]string) bucket.AttrsID {
	var sum uint64
	for key, value := range metadata {
		sum += xxhash.Sum64String(key + "\x00" + value)
	}
	return bucket.AttrsID(max(sum>>1, 1))
}

// newObject gives a file no checksum. A listing has none, and the same version must have the same cache key however it is found.
func newObject(name, etag string, size int64, updated time.Time, attrs bucket.Attrs) *object {
	o := &object{etag: etag, Object: bucket.Object{
		Name: name, Version: bucket.Version{VersionID: versionOf(etag, attrs.Metadata), Size: size}, AttrsID: attrsID(attrs.Metadata),
		Updated: updated.Truncate(time.Second), Attrs: attrs, // only a listing has the fraction
	}}
	if size == 0 && strings.HasSuffix(name, "/") { // a placeholder has no content, yet SeaweedFS can change its ETag
		o.VersionID = versionOf("", nil)
	}
	if target := attrs.Metadata[format.KeyTarget]; isSymlink(attrs.Metadata) && int64(len(target)) == size {
		o.Checksum, o.ChecksumKind = checksum.Of([]byte(target)), bucket.CRC32C
	}
	return o
}

func described(name string, reply *sdk.HeadObjectOutput) *object {
	o := newObject(name, aws.ToString(reply.ETag), aws.ToInt64(reply.ContentLength), aws.ToTime(reply.LastModified), bucket.Attrs{
		ContentType: aws.ToString(reply.ContentType), ContentEncoding: aws.ToString(reply.ContentEncoding), ContentLanguage: aws.ToString(reply.ContentLanguage),
		ContentDisposition: aws.ToString(reply.ContentDisposition), CacheControl: aws.ToString(reply.CacheControl),
		StorageClass: string(reply.StorageClass), KMSKey: aws.ToString(reply.SSEKMSKeyId), Metadata: fromHeaders(name, reply.Metadata),
	})
	o.serverID, o.encryption = aws.ToString(reply.VersionId), reply.ServerSideEncryption
	o.setWriteID(reply.Metadata[headerWriteID])
	return o
}

// setWriteID takes "" for another tool's object. An ID is the object's lineage, to which a move or a patch adds a dot and a digest of itself.
func (o *object) setWriteID(id string) {
	lineage, _, _ := strings.Cut(id, ".")
	o.writeID, o.Lineage = id, cmp.Or(lineage, strconv.FormatInt(int64(o.VersionID), 16))
}

// public returns nil for nil.
func (o *object) public() *bucket.Object {
	if o == nil {
		return nil
	}
	return &o.Object
}

// destination is an object to be written, as the requests describe it.
type destination struct {
	bucket.Target
	ifMatch, ifNoneMatch *string
	writeID              string // the value of headerWriteID
	encryption           types.ServerSideEncryption
}

// destinationOf has no condition yet. An object that has a key of its own keeps it.
func (s *store) destinationOf(t bucket.Target) destination {
	d := destination{Target: t, writeID: bucket.NewID(), encryption: types.ServerSideEncryption(s.opts.Encryption)}
	d.KMSKey = cmp.Or(t.KMSKey, s.opts.KMSKey)
	if d.KMSKey != "" && d.encryption != types.ServerSideEncryptionAwsKmsDsse {
		d.encryption = types.ServerSideEncryptionAwsKms
	}
	if strings.HasSuffix(t.Name, "/") && format.IsDefaultType(t.ContentType) {
		d.ContentType = directoryType
	}
	return d
}

// replacing takes nil for an object that is to be created.
func (d *destination) replacing(live *object) {
	if live == nil {
		d.ifMatch, d.ifNoneMatch = nil, new("*")
		return
	}
	d.ifMatch, d.ifNoneMatch = &live.etag, nil
	if live.encryption == types.ServerSideEncryptionAwsKmsDsse || d.encryption == "" {
		d.encryption, d.KMSKey = live.encryption, cmp.Or(d.KMSKey, live.KMSKey) // without its key, Amazon would take one of its own
	}
}

func (d *destination) headers() map[string]string {
	headers := toHeaders(d.Name, d.Metadata)
	headers[headerWriteID] = d.writeID
	return headers
}

// made reports whether live, which may be nil, is the result of writing size bytes to d.
func (d *destination) made(live *object, size int64) bool {
	return live != nil && live.writeID == d.writeID && live.Size == size
}

// storedAttrs returns the attributes as they will be read back.
func (d *destination) storedAttrs() bucket.Attrs {
	attrs := d.Attrs
	attrs.Metadata, attrs.ACL = fromHeaders(d.Name, d.headers()), nil
	return attrs
}

func optional(text string) *string {
	if text == "" {
		return nil
	}
	return &text
}
