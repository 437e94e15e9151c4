package gcsclient

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"net/http"
	"strings"
	"sync"
	"time"

	"google.golang.org/api/googleapi"
	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	listedFields = "name,size,generation,metageneration,crc32c,updated,metadata"
	objectFields = listedFields + ",contentType,contentEncoding,contentLanguage,contentDisposition,cacheControl" +
		",customTime,storageClass,kmsKeyName,timeFinalized"
)

// checksum is a CRC32C in the API's form: four big-endian bytes in base64.
type checksum struct {
	sum   uint32
	known bool
}

// UnmarshalText leaves a malformed checksum unknown.
func (c *checksum) UnmarshalText(text []byte) error {
	var buffer [8]byte
	if b, err := base64.StdEncoding.AppendDecode(buffer[:0], text); err == nil && len(b) == 4 {
		*c = checksum{binary.BigEndian.Uint32(b), true}
	}
	return nil
}

func encodeCRC(sum uint32) string {
	return base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, sum))
}

// toResource leaves out the key, which the service accepts only as a parameter of the request.
func toResource(t bucket.Target) *raw.Object {
	return &raw.Object{
		Name:               t.Name,
		ContentType:        t.ContentType,
		ContentEncoding:    t.ContentEncoding,
		ContentLanguage:    t.ContentLanguage,
		ContentDisposition: t.ContentDisposition,
		CacheControl:       t.CacheControl,
		CustomTime:         t.CustomTime,
		StorageClass:       t.StorageClass,
		Metadata:           t.Metadata,
		Acl:                toControls(t.ACL),
	}
}

func toControls(acl []bucket.Grant) (controls []*raw.ObjectAccessControl) {
	for _, g := range acl {
		controls = append(controls, &raw.ObjectAccessControl{Entity: g.Entity, Role: g.Role})
	}
	return controls
}

func fromControls(controls []*raw.ObjectAccessControl) (acl []bucket.Grant) {
	for _, c := range controls {
		acl = append(acl, bucket.Grant{Entity: c.Entity, Role: c.Role})
	}
	return acl
}

// toChange returns the body of a patch, in which a null clears a field and an absent field is kept.
func toChange(p bucket.Patch) *raw.Object {
	change := &raw.Object{Metadata: p.Set, Acl: toControls(p.ACL)}
	for _, key := range p.Remove {
		change.NullFields = append(change.NullFields, "Metadata."+key)
		change.ForceSendFields = []string{"Metadata"} // or the library drops the null keys of an empty map
	}
	if p.Headers == nil {
		return change
	}
	setOrClear := func(name string, field *string, value string) {
		*field = value
		if value == "" {
			change.NullFields = append(change.NullFields, name)
		}
	}
	setOrClear("ContentType", &change.ContentType, p.Headers.ContentType)
	setOrClear("ContentEncoding", &change.ContentEncoding, p.Headers.ContentEncoding)
	setOrClear("ContentLanguage", &change.ContentLanguage, p.Headers.ContentLanguage)
	setOrClear("ContentDisposition", &change.ContentDisposition, p.Headers.ContentDisposition)
	setOrClear("CacheControl", &change.CacheControl, p.Headers.CacheControl)
	change.CustomTime = p.Headers.CustomTime // the service refuses to clear it
	return change
}

// errEmptyReply is for a success with no resource, which the library passes on as nil or as zeros.
var errEmptyReply = failf(bucket.ErrUnavailable, "%v: the reply is empty", bucket.ErrUnavailable)

func (p *place) fromResource(r *raw.Object) (*bucket.Object, error) {
	if r == nil || r.Name == "" {
		return nil, errEmptyReply
	}
	var crc checksum
	_ = crc.UnmarshalText([]byte(r.Crc32c))
	updated, _ := time.Parse(time.RFC3339, r.Updated)
	return &bucket.Object{
		Name:    r.Name,
		Version: p.version(r.Generation, int64(r.Size), crc, r.TimeFinalized != ""),
		AttrsID: bucket.AttrsID(r.Metageneration),
		Updated: updated,
		Attrs: bucket.Attrs{
			ContentType:        r.ContentType,
			ContentEncoding:    r.ContentEncoding,
			ContentLanguage:    r.ContentLanguage,
			ContentDisposition: r.ContentDisposition,
			CacheControl:       r.CacheControl,
			CustomTime:         r.CustomTime,
			StorageClass:       r.StorageClass,
			KMSKey:             keyAlone(r.KmsKeyName),
			Metadata:           r.Metadata,
			ACL:                fromControls(r.Acl),
		},
	}, nil
}

// keyAlone drops the version from a key's name, as a write must.
func keyAlone(name string) string {
	key, _, _ := strings.Cut(name, "/cryptoKeyVersions/")
	return key
}

func (p *place) written(r *raw.Object, want bucket.Content) (*bucket.Object, error) {
	o, err := p.fromResource(r)
	if err != nil {
		return nil, err
	}
	return verified(o, want)
}

// verified returns the object that a write made, if it has the content that was meant.
func verified(o *bucket.Object, want bucket.Content) (*bucket.Object, error) {
	if o.Size != want.Size || o.HasCRC32C() && o.Checksum != want.CRC32C {
		return nil, failf(bucket.ErrChecksum, "%v: generation %d has %d bytes with CRC32C %08x, not %d with %08x",
			bucket.ErrChecksum, o.VersionID, o.Size, o.Checksum, want.Size, want.CRC32C)
	}
	return o, nil
}

// replies spares each page of a listing the growth of a buffer.
var replies = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// decodeReply reads a JSON reply into body, or returns the error that the reply holds.
func decodeReply[T any](res *http.Response, body *T) error {
	if err := googleapi.CheckResponse(res); err != nil {
		return err
	}
	buffer, _ := replies.Get().(*bytes.Buffer)
	defer replies.Put(buffer)
	buffer.Reset()
	if _, err := buffer.ReadFrom(res.Body); err != nil {
		return err
	}
	return json.Unmarshal(buffer.Bytes(), body)
}
