package fleet

import (
	"crypto/md5"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// SliceSize is the unit that a node downloads and keeps. Mounts of different releases share nodes,
// so neither it nor the names of slices may change.
const SliceSize = 4 << 20

// What mounts and nginx.conf.in agree on. No bucket's name starts with an underscore.
const (
	statusPath = "/_cistern/status"
	hitsPath   = "/_cistern/hits"
	missesPath = "/_cistern/misses"

	// callerHeader is a digest of the token. A node verifies it and files the result of an access check under it, and so keeps no token.
	callerHeader = "X-Cistern-Caller"
	// refreshHeader makes a node download a slice again.
	refreshHeader = "X-Cistern-Refresh"
	cacheHeader   = "X-Cistern-Cache"
	checksHeader  = "X-Cistern-Access-Checks"
)

// callerDigest is in the only form that stock nginx can verify. To pass for another caller takes a
// preimage of that caller's digest, which MD5's collisions do not give.
func callerDigest(authorization string) string {
	digest := md5.Sum([]byte(authorization))
	return base64.RawURLEncoding.EncodeToString(digest[:])
}

func escapedPath(bucketName, name string) string {
	return (&url.URL{Path: "/" + bucketName + "/" + name}).EscapedPath()
}

// object is one version, whose bytes never change.
type object struct {
	bucketName, name string
	bucket.Version
}

// uri is the object's address in Cloud Storage's XML API.
func (o *object) uri() string {
	return escapedPath(o.bucketName, o.name) + "?generation=" + strconv.FormatInt(int64(o.VersionID), 10)
}

// sliceKey is what is hashed to find the node for the byte at offset.
func (o *object) sliceKey(offset int64) string {
	return o.uri() + "#" + strconv.FormatInt(offset/SliceSize, 10)
}

func (o *object) sliceEnd(offset int64) int64 { return min((offset/SliceSize+1)*SliceSize, o.Size) }

// span is some bytes of one slice.
type span struct {
	*object
	offset, length int64
}

func (s span) byteRange() string {
	return strconv.FormatInt(s.offset, 10) + "-" + strconv.FormatInt(s.offset+s.length-1, 10)
}

// statusError is a refusal, which may be the node's own or the bucket's.
type statusError int

func (s statusError) Error() string { return fmt.Sprintf("it answered HTTP %d", int(s)) }

// checkReply catches a node that fronts another service, or files slices under the wrong key.
func (s span) checkReply(res *http.Response) error {
	if res.StatusCode == http.StatusMisdirectedRequest {
		return errUnserved
	}
	if res.StatusCode != http.StatusPartialContent {
		return statusError(res.StatusCode)
	}
	hashes := strings.Join(res.Header.Values("X-Goog-Hash"), ",")
	crc := "crc32c=" + base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, s.Checksum))
	switch {
	case res.Header.Get("Content-Range") != "bytes "+s.byteRange()+"/"+strconv.FormatInt(s.Size, 10):
		return wrongReply("range")
	case res.Header.Get("X-Goog-Generation") != strconv.FormatInt(int64(s.VersionID), 10):
		return wrongReply("generation")
	case strings.Contains(hashes, "crc32c=") && !strings.Contains(hashes, crc):
		return wrongReply("object")
	}
	return nil
}

func wrongReply(what string) error {
	return fmt.Errorf("it answered with another %s; run it with the output of cistern fleet config", what)
}
