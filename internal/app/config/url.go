package config

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"
)

// Scheme starts the URL of a bucket.
const Scheme = "gs://"

// ObjectURL is gs://BUCKET/NAME.
type ObjectURL struct{ Bucket, Name string }

func (u ObjectURL) String() string { return Scheme + u.Bucket + "/" + u.Name }

// IsURL reports whether text is meant for something in a bucket.
func IsURL(text string) bool { return strings.HasPrefix(fold(text), Scheme) }

func splitURL(text string) (u ObjectURL, valid bool) {
	text = strings.TrimLeft(text, " \t")
	if !IsURL(text) {
		return u, false
	}
	u.Bucket, u.Name, _ = strings.Cut(text[len(Scheme):], "/")
	return u, bucketName.MatchString(u.Bucket) && utf8.ValidString(u.Name) && !strings.ContainsAny(u.Name, "\r\n")
}

// ParseObjectURL wants the URL of an object that is no directory.
func ParseObjectURL(text string) (ObjectURL, error) {
	u, valid := splitURL(text)
	if !valid || u.Name == "" || strings.HasSuffix(u.Name, "/") {
		return u, fmt.Errorf("%q does not name an object; write gs://BUCKET/NAME", excerpt(text))
	}
	return u, nil
}

// ParseTreeURL wants the URL of a bucket or a directory. Its Name is "" or "a/b/".
func ParseTreeURL(text string) (ObjectURL, error) {
	u, valid := splitURL(text)
	prefix, err := objectPrefix.parse(u.Name)
	if !valid || err != nil {
		return u, fmt.Errorf("%q does not name a bucket or a directory; write gs://BUCKET or gs://BUCKET/DIR", excerpt(text))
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
		return "", errors.New("write a local path, or gs://BUCKET/NAME")
	}
	return u.String(), nil
}}

// bucketName follows Cloud Storage's rules for characters and greatest length.
// It allows names under three characters, which emulators accept.
var bucketName = regexp.MustCompile(`^[a-z0-9]([a-z0-9._-]{0,220}[a-z0-9])?$`)

// ParseBucket returns the bucket that a command-line argument names, or "" for
// a dynamic mount.
func ParseBucket(arg string) (name string, err error) {
	if arg == "" || arg == "_" {
		return "", nil
	}
	name, dir, _ := strings.Cut(strings.TrimPrefix(arg, Scheme), "/")
	if !bucketName.MatchString(name) {
		return "", fmt.Errorf(`%q is not a bucket name; use lower-case letters and digits, with "-", "_" or "." between them`, excerpt(arg))
	}
	if dir = strings.Trim(dir, "/"); dir != "" {
		return "", fmt.Errorf("%q names a directory in a bucket; mount %s with --only-dir=%q", excerpt(arg), name, excerpt(dir))
	}
	return name, nil
}
