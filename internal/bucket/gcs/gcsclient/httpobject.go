package gcsclient

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"
	"net/http"
	"strings"
	"time"

	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	listedFields = "name,size,generation,metageneration,crc32c,updated,metadata"
	objectFields = listedFields + ",contentType,contentEncoding,contentLanguage,contentDisposition,cacheControl" +
		",customTime,storageClass,kmsKeyName,timeFinalized,retentionExpirationTime,eventBasedHold"
)

// objectCRC is a CRC32C in the API's form: four big-endian bytes in base64.
type objectCRC struct {
	sum   uint32
	known bool
}

// UnmarshalText leaves a malformed checksum unknown.
func (c *objectCRC) UnmarshalText(text []byte) error {
	var buffer [8]byte
	if b, err := base64.StdEncoding.AppendDecode(buffer[:0], text); err == nil && len(b) == 4 {
		*c = objectCRC{binary.BigEndian.Uint32(b), true}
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

// fromResource takes the results of a call whose reply is an object.
func (h *httpProtocol) fromResource(r *raw.Object, err error) (*bucket.Object, error) {
	if err != nil || r.Name == "" {
		return nil, cmp.Or(err, errEmptyReply)
	}
	var crc objectCRC
	_ = crc.UnmarshalText([]byte(r.Crc32c))
	return &bucket.Object{
		Name:     r.Name,
		Version:  h.version(r.Generation, int64(r.Size), crc, r.TimeFinalized != ""),
		AttrsID:  bucket.AttrsID(r.Metageneration),
		Updated:  parseTime(r.Updated),
		Retained: r.RetentionExpirationTime != "" || r.EventBasedHold,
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

// parseTime returns the zero time for a missing or malformed one.
func parseTime(text string) time.Time {
	t, _ := time.Parse(time.RFC3339, text)
	return t
}

// writeParams are the parameters of any request that writes t.
func writeParams(t bucket.Target) params {
	p := params{"fields": objectFields, "ifGenerationMatch": decimal(t.IfVersion), "kmsKeyName": t.KMSKey}
	if t.IfAttrs != 0 {
		p["ifMetagenerationMatch"] = decimal(t.IfAttrs)
	}
	return p
}

func (h *httpProtocol) stat(ctx context.Context, name string) (*bucket.Object, error) {
	p := params{"fields": objectFields + ",acl(entity,role)", "projection": "full"}
	return h.fromResource(call[raw.Object](ctx, h, http.MethodGet, pathOf("o", name), p, nil))
}

func (h *httpProtocol) compose(ctx context.Context, t bucket.Target, sources []bucket.Ref) (*bucket.Object, error) {
	body := &raw.ComposeRequest{Destination: toResource(t)}
	for _, s := range sources {
		body.SourceObjects = append(body.SourceObjects, &raw.ComposeRequestSourceObjects{Name: s.Name, Generation: int64(s.VersionID)})
	}
	return h.fromResource(call[raw.Object](ctx, h, http.MethodPost, pathOf("o", t.Name, "compose"), writeParams(t), body))
}

func (h *httpProtocol) patch(ctx context.Context, patch bucket.Patch) (*bucket.Object, error) {
	p := writeParams(bucket.Target{IfVersion: patch.VersionID})
	return h.fromResource(call[raw.Object](ctx, h, http.MethodPatch, pathOf("o", patch.Name), p, toChange(patch)))
}

func (h *httpProtocol) move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	p := writeParams(bucket.Target{IfVersion: m.IfVersion})
	p["ifSourceGenerationMatch"] = decimal(m.VersionID)
	return h.fromResource(call[raw.Object](ctx, h, http.MethodPost, pathOf("o", m.Name, "moveTo", "o", m.To), p, nil))
}

func (h *httpProtocol) delete(ctx context.Context, r bucket.Ref) error {
	p := params{"ifGenerationMatch": decimal(r.VersionID)}
	if r.Disposable {
		p["generation"] = decimal(r.VersionID)
	}
	return h.remove(ctx, h.withQuery(h.bucketURL+pathOf("o", r.Name), p))
}

// listedObject takes less memory than raw.Object, and parses without temporary strings.
type listedObject struct {
	Name           string            `json:"name"`
	Size           int64             `json:"size,string"`
	Generation     int64             `json:"generation,string"`
	Metageneration bucket.AttrsID    `json:"metageneration,string"`
	CRC32C         objectCRC         `json:"crc32c"`
	Updated        time.Time         `json:"updated"`
	Finalized      time.Time         `json:"timeFinalized"`
	Metadata       map[string]string `json:"metadata"`
}

type listReply struct {
	Items         []listedObject `json:"items"`
	Prefixes      []string       `json:"prefixes"`
	NextPageToken string         `json:"nextPageToken"`
}

func (h *httpProtocol) list(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	fields := listedFields
	if h.zonal.Load() {
		fields += ",timeFinalized"
	}
	p := params{
		"fields": "nextPageToken,prefixes,items(" + fields + ")", "prefix": q.Prefix,
		"startOffset": q.From, "endOffset": q.Before, "maxResults": decimal(q.Limit), "pageToken": q.PageToken,
	}
	if q.Shallow {
		p["delimiter"], p["includeTrailingDelimiter"] = "/", "true"
	}
	if q.Shallow && h.listsFolders() {
		p["includeFoldersAsPrefixes"] = "true"
	}
	reply, err := call[listReply](ctx, h, http.MethodGet, "/o", p, nil)
	if err != nil {
		return nil, err
	}
	page := &bucket.Page{Objects: make([]bucket.Object, len(reply.Items)), Prefixes: reply.Prefixes, NextToken: reply.NextPageToken}
	for i, item := range reply.Items {
		page.Objects[i] = bucket.Object{
			Name:    item.Name,
			Version: h.version(item.Generation, item.Size, item.CRC32C, !item.Finalized.IsZero()),
			AttrsID: item.Metageneration,
			Updated: item.Updated,
			Attrs:   bucket.Attrs{Metadata: item.Metadata},
		}
	}
	return page, nil
}
