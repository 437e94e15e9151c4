package gcssim

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
)

// admits checks the preconditions whose names start with prefix ("if" or
// "ifSource") against o, which may be nil, and replies 412 if one fails.
func (c *call) admits(prefix string, o *Object) bool {
	var generation, metageneration int64
	if o != nil {
		generation, metageneration = o.Generation, o.Metageneration
	}
	return c.matches(prefix, "Generation", generation) && c.matches(prefix, "Metageneration", metageneration)
}

func (c *call) matches(prefix, name string, have int64) bool {
	want := c.query.Get(prefix+name+"Match") + c.r.Header.Get("X-Goog-"+prefix+"-"+name+"-Match")
	if want != "" && want != strconv.FormatInt(have, 10) {
		c.fail(http.StatusPreconditionFailed, "At least one of the pre-conditions you specified did not hold.")
		return false
	}
	return true
}

// exists replies with an error unless o is live and is the generation that param names.
func (c *call) exists(o *Object, param string) bool {
	if want, _ := strconv.ParseInt(c.query.Get(param), 10, 64); o == nil || want != 0 && want != o.Generation {
		c.failMissing(c.object)
		return false
	}
	return true
}

// failMissing replies 404, or 403 to a caller who may not learn which names exist.
func (c *call) failMissing(name string) {
	if c.permits(MayList) {
		c.fail(http.StatusNotFound, "No such object: "+c.bucket.Name+"/"+name)
	}
}

func (c *call) stat() {
	if o := c.bucket.Get(c.object); c.exists(o, "generation") && c.admits("if", o) {
		c.respondObject(o)
	}
}

func (c *call) download() {
	generation, _ := strconv.ParseInt(c.query.Get("generation"), 10, 64)
	o := c.bucket.version(c.object, generation)
	if !c.exists(o, "generation") || !c.admits("if", o) {
		return
	}
	if c.bucket.isLocked(o) {
		c.fail(http.StatusBadRequest, "Cloud KMS key is disabled, destroyed, or scheduled to be destroyed.")
		return
	}
	h := c.w.Header()
	h.Set("Content-Type", "application/octet-stream")
	h.Set("Cache-Control", "private, max-age=0")
	h.Set("Last-Modified", o.Updated.Format(http.TimeFormat))
	h.Set("X-Goog-Generation", strconv.FormatInt(o.Generation, 10))
	h.Set("X-Goog-Metageneration", strconv.FormatInt(o.Metageneration, 10))
	h.Set("X-Goog-Hash", "crc32c="+encodeCRC(o.CRC32C))
	h.Set("X-Goog-Stored-Content-Length", strconv.FormatInt(o.Size, 10))
	body := c.pace(c.w, &c.server.stats.Downloaded)
	if o.ContentEncoding == "gzip" {
		h.Set("X-Goog-Stored-Content-Encoding", "gzip")
		if !strings.Contains(c.r.Header.Get("Accept-Encoding"), "gzip") {
			// Decompressive transcoding: the whole object, whatever range was asked for.
			if z, err := gzip.NewReader(bytes.NewReader(o.Bytes())); err == nil {
				_, _ = io.Copy(body, z)
			}
			return
		}
	}
	if c.fault == IgnoreRange {
		c.r.Header.Del("Range")
	}
	off, n, ranged := parseRange(c.r.Header.Get("Range"), o.Size)
	if ranged && n <= 0 {
		c.fail(http.StatusRequestedRangeNotSatisfiable, "The requested range cannot be satisfied.")
		return
	}
	if o.ContentEncoding == "gzip" {
		h.Set("Content-Encoding", "gzip")
	}
	h.Set("Content-Length", strconv.FormatInt(n, 10))
	if ranged {
		h.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", off, off+n-1, o.Size))
		c.w.WriteHeader(http.StatusPartialContent)
	}
	if c.r.Method == http.MethodGet && n > 0 {
		c.send(body, o, off, n)
	}
}

// send ignores write errors, which mean that the client has left.
func (c *call) send(body io.Writer, o *Object, off, n int64) {
	half := n / 2
	switch {
	case c.breaksBody():
		_ = o.WriteRange(body, off, half)
		_ = http.NewResponseController(c.w).Flush()
		c.breakOff()
	case c.fault == FlipByte:
		_ = o.WriteRange(body, off, half)
		_, _ = body.Write([]byte{^o.Range(off+half, 1)[0]})
		_ = o.WriteRange(body, off+half+1, n-half-1)
	default:
		_ = o.WriteRange(body, off, n)
	}
}

func parseRange(header string, size int64) (off, n int64, ranged bool) {
	first, last, ranged := strings.Cut(strings.TrimPrefix(header, "bytes="), "-")
	if !ranged {
		return 0, size, false
	}
	off, _ = strconv.ParseInt(first, 10, 64)
	end, _ := strconv.ParseInt(last, 10, 64)
	switch {
	case first == "":
		return max(size-end, 0), min(end, size), true
	case last == "":
		return off, size - off, true
	}
	return off, min(end+1, size) - off, true
}
