package bucket

import "strings"

// S3Prefix starts the name of a bucket in S3, wherever Cistern keeps one. No bucket of Cloud Storage has a colon in its name.
const S3Prefix = "s3:"

// IsS3 takes the name of a bucket, or a path that starts with one.
func IsS3(name string) bool { return strings.HasPrefix(name, S3Prefix) }

// URL names an object or a directory as the store's own tools do. With the object "" it ends in a slash.
func URL(name, object string) string { return PathURL(name + "/" + object) }

// PathURL is URL for the name of a bucket, or a path that starts with one.
func PathURL(path string) string {
	if rest, found := strings.CutPrefix(path, S3Prefix); found {
		return "s3://" + rest
	}
	return "gs://" + path
}
