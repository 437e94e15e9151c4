package config

import (
	"fmt"
	"regexp"
	"strings"
)

const bucketScheme = "gs://"

// bucketName follows Cloud Storage's rules for characters and greatest length.
// It allows names under three characters, which emulators accept.
var bucketName = regexp.MustCompile(`^[a-z0-9]([a-z0-9._-]{0,220}[a-z0-9])?$`)

// ParseBucket returns the bucket that a command-line argument names, or "" for
// a dynamic mount.
func ParseBucket(arg string) (name string, err error) {
	if arg == "" || arg == "_" {
		return "", nil
	}
	name, dir, _ := strings.Cut(strings.TrimPrefix(arg, bucketScheme), "/")
	if !bucketName.MatchString(name) {
		return "", fmt.Errorf(`%q is not a bucket name; use lower-case letters and digits, with "-", "_" or "." between them`, excerpt(arg))
	}
	if dir = strings.Trim(dir, "/"); dir != "" {
		return "", fmt.Errorf("%q names a directory in a bucket; mount %s with --only-dir=%q", excerpt(arg), name, excerpt(dir))
	}
	return name, nil
}
