package gcssim

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"unicode/utf8"
)

const (
	maxNameBytes      = 1024
	maxComposeSources = 32
)

// decode reads the request's JSON body, which may be absent, or replies 400.
func decode[T any](c *call, body *T) bool {
	if err := json.NewDecoder(c.r.Body).Decode(body); err != nil && !errors.Is(err, io.EOF) {
		c.fail(http.StatusBadRequest, "Parse Error: "+err.Error())
		return false
	}
	return true
}

// validName replies 400 to a name that the service refuses.
func (c *call) validName(name string) bool {
	if name == "" || name == "." || name == ".." || len(name) > maxNameBytes ||
		!utf8.ValidString(name) || strings.ContainsAny(name, "\r\n") {
		c.fail(http.StatusBadRequest, "The specified name is not valid.")
		return false
	}
	return true
}

// create stores a new generation, or replies with an error and returns nil.
func (c *call) create(a attrs, content Object) *Object {
	o := a.over(content)
	o.Name = cmp.Or(c.object, a.Name)
	if !c.validName(o.Name) {
		return nil
	}
	o.KMSKey = c.query.Get("kmsKeyName")
	if strings.Contains(o.KMSKey, keyVersions) {
		c.fail(http.StatusBadRequest, "The name of a key must not include a version.")
		return nil
	}
	stated := a.CRC32C
	for hash := range strings.SplitSeq(strings.Join(c.r.Header.Values("X-Goog-Hash"), ","), ",") {
		if sum, ok := strings.CutPrefix(strings.TrimSpace(hash), "crc32c="); ok {
			stated = sum
		}
	}
	if actual := encodeCRC(o.CRC32C); stated != "" && stated != actual {
		c.fail(http.StatusBadRequest, fmt.Sprintf("Provided CRC32C %q doesn't match calculated CRC32C %q.", stated, actual))
		return nil
	}
	c.bucket.mu.Lock()
	defer c.bucket.mu.Unlock()
	old := c.bucket.objects.values[o.Name]
	if !c.admits("if", old) || !c.permitsReplacing(old) {
		return nil
	}
	return c.bucket.commit(o)
}

func (c *call) delete() {
	c.bucket.mu.Lock()
	defer c.bucket.mu.Unlock()
	if o := c.bucket.objects.values[c.object]; c.exists(o, "generation") && c.admits("if", o) {
		c.bucket.objects.remove(c.object)
		c.w.WriteHeader(http.StatusNoContent)
	}
}

type rewriteResource struct {
	Done                bool           `json:"done"`
	ObjectSize          int64          `json:"objectSize,string"`
	TotalBytesRewritten int64          `json:"totalBytesRewritten,string"`
	Resource            objectResource `json:"resource"`
}

// copy serves copyTo, rewriteTo and moveTo within one bucket.
func (c *call) copy(verb string) {
	var a attrs
	if !decode(c, &a) || !c.validName(c.target) {
		return
	}
	c.bucket.mu.Lock()
	defer c.bucket.mu.Unlock()
	objects := &c.bucket.objects
	source := objects.values[c.object]
	if !c.exists(source, "sourceGeneration") || !c.admits("ifSource", source) || !c.admits("if", objects.values[c.target]) {
		return
	}
	if !c.permitsOn(c.target, MayCreate) || !c.permitsReplacing(objects.values[c.target]) {
		return
	}
	o := new(*source)
	if verb == "moveTo" {
		objects.remove(c.object)
	} else if !a.empty() { // attributes, if given, replace the source's
		o = a.over(Object{Size: source.Size, CRC32C: source.CRC32C, extents: source.extents})
	}
	o.Name = c.target
	c.bucket.commit(o)
	if verb == "rewriteTo" {
		respond(c, rewriteResource{Done: true, ObjectSize: o.Size, TotalBytesRewritten: o.Size, Resource: c.resource(o, nil)})
	} else {
		c.respondObject(o)
	}
}

type composeRequest struct {
	Destination         attrs
	DeleteSourceObjects bool
	SourceObjects       []struct {
		Name                string
		Generation          json.Number
		ObjectPreconditions struct{ IfGenerationMatch json.Number }
	}
}

func (c *call) compose() {
	var req composeRequest
	if !decode(c, &req) {
		return
	}
	if n := len(req.SourceObjects); n == 0 || n > maxComposeSources {
		c.fail(http.StatusBadRequest, "A compose request takes 1 to 32 sources.")
		return
	}
	var content Object
	for _, s := range req.SourceObjects {
		if !c.permitsOn(s.Name, MayGet) {
			return
		}
		o := c.bucket.Get(s.Name)
		other := func(want json.Number) bool { return want != "" && string(want) != strconv.FormatInt(o.Generation, 10) }
		if o == nil || other(s.Generation) {
			c.failMissing(s.Name)
			return
		}
		if other(s.ObjectPreconditions.IfGenerationMatch) {
			c.fail(http.StatusPreconditionFailed, "A source precondition did not hold.")
			return
		}
		content.StorageClass = cmp.Or(content.StorageClass, o.StorageClass)
		if o.StorageClass != content.StorageClass {
			c.fail(http.StatusBadRequest, "The sources must have the same storage class.")
			return
		}
		for _, e := range o.extents {
			content.grow(e.data)
		}
	}
	req.Destination.CRC32C = "" // the service does not check it
	req.Destination.StorageClass = content.StorageClass
	o := c.create(req.Destination, content)
	if o == nil {
		return
	}
	for _, s := range req.SourceObjects {
		if req.DeleteSourceObjects && s.Name != c.object {
			c.bucket.Delete(s.Name)
		}
	}
	c.respondObject(o)
}
