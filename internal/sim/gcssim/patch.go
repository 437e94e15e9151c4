package gcssim

import (
	"encoding/json"
	"net/http"
	"time"
)

// patchRequest tells a null field, which is cleared, from an absent one, which is kept.
type patchRequest struct {
	set    attrs
	fields map[string]json.RawMessage
}

func (p *patchRequest) UnmarshalJSON(data []byte) error {
	if err := json.Unmarshal(data, &p.set); err != nil {
		return err
	}
	return json.Unmarshal(data, &p.fields)
}

func (p *patchRequest) clears(field string) bool { return string(p.fields[field]) == "null" }

// over returns a patched copy of old.
func (p *patchRequest) over(old *Object) *Object {
	o := p.set.over(*old)
	o.StorageClass = old.StorageClass // only a rewrite changes it
	for field, value := range map[string]*string{
		"contentType": &o.ContentType, "contentEncoding": &o.ContentEncoding, "contentLanguage": &o.ContentLanguage,
		"contentDisposition": &o.ContentDisposition, "cacheControl": &o.CacheControl, "customTime": &o.CustomTime,
	} {
		if p.clears(field) {
			*value = ""
		}
	}
	if p.clears("metadata") {
		o.Metadata = nil
	}
	return o
}

// customTime returns the zero time for an object that has none.
func (o *Object) customTime() time.Time {
	t, _ := time.Parse(time.RFC3339, o.CustomTime)
	return t
}

func (c *call) patch() {
	var request patchRequest
	if !decode(c, &request) {
		return
	}
	c.bucket.mu.Lock()
	defer c.bucket.mu.Unlock()
	old := c.bucket.objects.values[c.object]
	if !c.exists(old, "generation") || !c.admits("if", old) {
		return
	}
	patched := request.over(old)
	if patched.customTime().Before(old.customTime()) {
		c.fail(http.StatusBadRequest, "A custom time cannot be removed or made earlier.")
		return
	}
	c.bucket.revise(patched)
	c.respondObject(patched)
}
