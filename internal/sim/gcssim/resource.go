package gcssim

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"maps"
	"net/url"
	"strconv"
	"strings"
)

const (
	timeFormat = "2006-01-02T15:04:05.000Z"
	// keyVersions joins the name of a key to the version that encrypted an object.
	keyVersions = "/cryptoKeyVersions/"
)

type errorResource struct {
	Error struct {
		Code    int    `json:"code"`
		Message string `json:"message"`
	} `json:"error"`
}

type listing[T any] struct {
	NextPageToken string   `json:"nextPageToken,omitempty"`
	Prefixes      []string `json:"prefixes,omitempty"`
	Items         []T      `json:"items,omitempty"`
}

type bucketResource struct {
	Name         string            `json:"name"`
	StorageClass string            `json:"storageClass,omitempty"`
	Location     string            `json:"location,omitempty"`
	Retention    retentionResource `json:"retentionPolicy,omitzero"`
}

type retentionResource struct {
	Seconds int64 `json:"retentionPeriod,string"`
}

type layoutResource struct {
	Bucket                string `json:"bucket"`
	Location              string `json:"location"`
	LocationType          string `json:"locationType"`
	HierarchicalNamespace struct {
		Enabled bool `json:"enabled"`
	} `json:"hierarchicalNamespace,omitzero"`
}

type objectResource struct {
	Kind               string            `json:"kind,omitempty"`
	Bucket             string            `json:"bucket,omitempty"`
	Name               string            `json:"name,omitempty"`
	StorageClass       string            `json:"storageClass,omitempty"`
	Size               string            `json:"size,omitempty"`
	CRC32C             string            `json:"crc32c,omitempty"`
	Generation         int64             `json:"generation,omitempty,string"`
	Metageneration     int64             `json:"metageneration,omitempty,string"`
	Updated            string            `json:"updated,omitempty"`
	TimeCreated        string            `json:"timeCreated,omitempty"`
	TimeFinalized      string            `json:"timeFinalized,omitempty"`
	MediaLink          string            `json:"mediaLink,omitempty"`
	ContentType        string            `json:"contentType,omitempty"`
	ContentEncoding    string            `json:"contentEncoding,omitempty"`
	ContentLanguage    string            `json:"contentLanguage,omitempty"`
	ContentDisposition string            `json:"contentDisposition,omitempty"`
	CacheControl       string            `json:"cacheControl,omitempty"`
	CustomTime         string            `json:"customTime,omitempty"`
	KMSKeyName         string            `json:"kmsKeyName,omitempty"`
	Metadata           map[string]string `json:"metadata,omitempty"`
	ACL                []Grant           `json:"acl,omitempty"`
}

// mask is the set of object fields that a client asked for. Nil is all of them.
type mask map[string]bool

// itemMask reads the items(a,b) part of a listing's fields parameter.
func itemMask(fields string) mask {
	_, inner, ok := strings.Cut(fields, "items(")
	if !ok {
		return nil
	}
	inner, _, _ = strings.Cut(inner, ")")
	m := mask{}
	for field := range strings.SplitSeq(inner, ",") {
		m[field] = true
	}
	return m
}

func (m mask) has(field string) bool { return m == nil || m[field] }

func masked[T any](m mask, field string, value T) (kept T) {
	if m.has(field) {
		return value
	}
	return kept
}

func (c *call) resource(o *Object, m mask) objectResource {
	o = c.bucket.stated(o)
	updated := o.Updated.Format(timeFormat)
	r := objectResource{
		Kind:               masked(m, "kind", "storage#object"),
		Bucket:             masked(m, "bucket", c.bucket.Name),
		Name:               masked(m, "name", o.Name),
		StorageClass:       masked(m, "storageClass", o.StorageClass),
		Size:               masked(m, "size", strconv.FormatInt(o.Size, 10)),
		CRC32C:             masked(m, "crc32c", encodeCRC(o.CRC32C)),
		Generation:         masked(m, "generation", o.Generation),
		Metageneration:     masked(m, "metageneration", o.Metageneration),
		Updated:            masked(m, "updated", updated),
		TimeCreated:        masked(m, "timeCreated", updated),
		ContentType:        masked(m, "contentType", o.ContentType),
		ContentEncoding:    masked(m, "contentEncoding", o.ContentEncoding),
		ContentLanguage:    masked(m, "contentLanguage", o.ContentLanguage),
		ContentDisposition: masked(m, "contentDisposition", o.ContentDisposition),
		CacheControl:       masked(m, "cacheControl", o.CacheControl),
		CustomTime:         masked(m, "customTime", o.CustomTime),
		Metadata:           masked(m, "metadata", o.Metadata),
	}
	if o.KMSKey != "" {
		r.KMSKeyName = masked(m, "kmsKeyName", o.KMSKey+keyVersions+"1")
	}
	if c.bucket.isLocked(o) {
		r.CRC32C = ""
	}
	if c.query.Get("projection") == "full" {
		r.ACL = masked(m, "acl", o.ACL)
	}
	if !o.Unfinalized {
		r.TimeFinalized = masked(m, "timeFinalized", updated)
	}
	if m.has("mediaLink") {
		r.MediaLink = "http://" + c.r.Host + "/download/storage/v1/b/" + c.bucket.Name + "/o/" + url.PathEscape(o.Name) +
			"?generation=" + strconv.FormatInt(o.Generation, 10) + "&alt=media"
	}
	return r
}

func (c *call) respondObject(o *Object) {
	if c.rpc != nil {
		c.rpc.object = o
		return
	}
	respond(c, c.resource(o, nil))
}

func encodeCRC(sum uint32) string {
	var b [4]byte
	binary.BigEndian.PutUint32(b[:], sum)
	return base64.StdEncoding.EncodeToString(b[:])
}

// attrs is the writable part of an object resource. A null metadata value deletes its key.
type attrs struct {
	Name, CRC32C                                  string
	ContentType, ContentEncoding, ContentLanguage string
	ContentDisposition, CacheControl              string
	CustomTime, StorageClass                      string
	Metadata                                      map[string]*string
	ACL                                           []Grant
}

func (a attrs) empty() bool {
	return a.Metadata == nil && a.CustomTime+a.StorageClass == "" &&
		a.ContentType+a.ContentEncoding+a.ContentLanguage+a.ContentDisposition+a.CacheControl == ""
}

// over returns a copy of o with the attributes that a sets.
func (a attrs) over(o Object) *Object {
	o.ContentType = cmp.Or(a.ContentType, o.ContentType)
	o.ContentEncoding = cmp.Or(a.ContentEncoding, o.ContentEncoding)
	o.ContentLanguage = cmp.Or(a.ContentLanguage, o.ContentLanguage)
	o.ContentDisposition = cmp.Or(a.ContentDisposition, o.ContentDisposition)
	o.CacheControl = cmp.Or(a.CacheControl, o.CacheControl)
	o.CustomTime = cmp.Or(a.CustomTime, o.CustomTime)
	o.StorageClass = cmp.Or(a.StorageClass, o.StorageClass)
	if a.ACL != nil {
		o.ACL = a.ACL
	}
	if len(a.Metadata) == 0 {
		return &o
	}
	merged := map[string]string{}
	maps.Copy(merged, o.Metadata)
	for key, value := range a.Metadata {
		if value == nil {
			delete(merged, key)
		} else {
			merged[key] = *value
		}
	}
	o.Metadata = merged
	return &o
}
