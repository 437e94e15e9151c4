package config

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// These start the URL of a bucket.
const (
	gcsScheme = "gs://"
	s3Scheme  = "s3://"
)

// ObjectURL is gs://BUCKET/NAME or s3://BUCKET/NAME. The latter's Bucket starts with bucket.S3Prefix.
type ObjectURL struct{ Bucket, Name string }

func (u ObjectURL) String() string { return bucket.URL(u.Bucket, u.Name) }

// IsURL reports whether text is meant for something in a bucket.
func IsURL(text string) bool { return strings.HasPrefix(fold(text), gcsScheme) || isS3URL(text) }

func isS3URL(text string) bool { return strings.HasPrefix(fold(text), s3Scheme) }

func splitURL(text string) (u ObjectURL, valid bool) {
	text = strings.TrimLeft(text, " \t")
	if !IsURL(text) {
		return u, false
	}
	name, object, _ := strings.Cut(text[len(gcsScheme):], "/")
	u = ObjectURL{name, object}
	if isS3URL(text) {
		u.Bucket = bucket.S3Prefix + name
	}
	return u, bucketName.MatchString(name) && utf8.ValidString(u.Name) && !strings.ContainsAny(u.Name, "\r\n")
}

// ParseObjectURL wants the URL of an object that is no directory.
func ParseObjectURL(text string) (ObjectURL, error) {
	u, valid := splitURL(text)
	if !valid || u.Name == "" || strings.HasSuffix(u.Name, "/") {
		return u, fmt.Errorf("%q does not name an object; write gs://BUCKET/NAME or s3://BUCKET/NAME", excerpt(text))
	}
	return u, nil
}

// ParseTreeURL wants the URL of a bucket or a directory. Its Name is "" or "a/b/".
func ParseTreeURL(text string) (ObjectURL, error) {
	u, valid := splitURL(text)
	prefix, err := objectPrefix.parse(u.Name)
	if !valid || err != nil {
		return u, fmt.Errorf("%q does not name a bucket or a directory; write gs://BUCKET[/DIR] or s3://BUCKET[/DIR]", excerpt(text))
	}
	return ObjectURL{u.Bucket, prefix}, nil
}

// pathOrURL reads the name of a file that may be in a bucket.
var pathOrURL = parser[string]{localPath.kind, func(s string) (string, error) {
	if !IsURL(s) {
		return localPath.parse(s)
	}
	u, err := ParseObjectURL(s)
	if err != nil {
		return "", errors.New("write a local path, or gs://BUCKET/NAME or s3://BUCKET/NAME")
	}
	return u.String(), nil
}}

// bucketName follows Cloud Storage's rules for characters and greatest length.
// It allows names under three characters, which emulators accept.
var bucketName = regexp.MustCompile(`^[a-z0-9]([a-z0-9._-]{0,220}[a-z0-9])?$`)

// Source is what a mount shows.
type Source struct {
	Bucket string // "" is every bucket of Cloud Storage
	Dir    string // "" or "a/b/"
}

// ParseSource reads the argument that names a bucket. It also takes s3:BUCKET, since the name of a systemd unit has no slash.
func ParseSource(arg string) (Source, error) {
	url := arg
	if !isS3URL(arg) && bucket.IsS3(arg) {
		url = bucket.PathURL(arg)
	}
	if !isS3URL(url) {
		name, err := ParseBucket(arg)
		return Source{Bucket: name}, err
	}
	u, err := ParseTreeURL(url)
	return Source{u.Bucket, u.Name}, err
}

// String returns the argument that ParseSource reads.
func (s Source) String() string {
	if bucket.IsS3(s.Bucket) {
		return strings.TrimSuffix(bucket.URL(s.Bucket, s.Dir), "/")
	}
	return cmp.Or(s.Bucket, "_")
}

// ParseBucket returns the bucket of Cloud Storage that an argument names, or "" for a dynamic mount.
func ParseBucket(arg string) (name string, err error) {
	if arg == "" || arg == "_" {
		return "", nil
	}
	name, dir, _ := strings.Cut(strings.TrimPrefix(arg, gcsScheme), "/")
	if !bucketName.MatchString(name) {
		return "", fmt.Errorf(`%q is not a bucket name; use lower-case letters and digits, with "-", "_" or "." between them`, excerpt(arg))
	}
	if dir = strings.Trim(dir, "/"); dir != "" {
		return "", fmt.Errorf("%q names a directory in a bucket; mount %s with --only-dir=%q", excerpt(arg), name, excerpt(dir))
	}
	return name, nil
}
