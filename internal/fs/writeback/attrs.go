package writeback

import (
	"encoding/json"
	"maps"
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// storedAttrs is bucket.Attrs as the log has them.
type storedAttrs struct {
	ContentType        string            `json:"type,omitempty"`
	ContentEncoding    string            `json:"encoding,omitempty"`
	ContentLanguage    string            `json:"language,omitempty"`
	ContentDisposition string            `json:"disposition,omitempty"`
	CacheControl       string            `json:"cache_control,omitempty"`
	CustomTime         string            `json:"custom_time,omitempty"`
	StorageClass       string            `json:"class,omitempty"`
	KMSKey             string            `json:"key,omitempty"`
	Metadata           map[string]string `json:"metadata,omitempty"`
	ACL                []bucket.Grant    `json:"acl,omitzero"`
}

func encodeAttrs(a bucket.Attrs) json.RawMessage {
	text, _ := json.Marshal(storedAttrs(a)) // strings always encode
	return slices.Clone(text)               // without spare capacity
}

func decodeAttrs(text json.RawMessage) bucket.Attrs {
	var a storedAttrs
	_ = json.Unmarshal(text, &a) // the log's checksum has covered it
	return bucket.Attrs(a)
}

// edit says which of a change's attributes a patch sets. It leaves the others to whoever else may edit them.
type edit struct {
	Keys    []string `json:"keys,omitempty"` // of the metadata; one that the attributes lack is removed
	Headers bool     `json:"headers,omitempty"`
	ACL     bool     `json:"acl,omitempty"`
}

// with returns what is set after p too. e may be nil.
func (e *edit) with(p bucket.Patch) *edit {
	var both edit
	if e != nil {
		both = *e
	}
	keys := slices.Concat(both.Keys, slices.Collect(maps.Keys(p.Set)), p.Remove)
	slices.Sort(keys)
	return &edit{Keys: slices.Compact(keys), Headers: both.Headers || p.Headers != nil, ACL: both.ACL || p.ACL != nil}
}

// patch returns the request that gives an object these parts of a.
func (e *edit) patch(ref bucket.Ref, a bucket.Attrs) bucket.Patch {
	p := bucket.Patch{Ref: ref, Set: map[string]string{}}
	for _, key := range e.Keys {
		if value, set := a.Metadata[key]; set {
			p.Set[key] = value
		} else {
			p.Remove = append(p.Remove, key)
		}
	}
	if e.Headers {
		p.Headers = &a
	}
	if e.ACL {
		p.ACL = a.ACL
	}
	return p
}
