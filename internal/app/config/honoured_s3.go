package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const s3FlagPrefix = "s3-"

func s3Options(d *draft) []option {
	return []option{
		{
			flag: "s3-region", key: "s3.region", own: true,
			value: into(&d.S3.Region, label),
			help:  "Region of the bucket, in place of `AWS_REGION` and the profile's. Amazon's service corrects a wrong one.",
		},
		{
			flag: "s3-profile", key: "s3.profile", own: true,
			value: into(&d.S3.Profile, label),
			help:  "Profile in the files of AWS's tools, in place of `AWS_PROFILE`.",
		},
		{
			flag: "s3-addressing", key: "s3.addressing", def: "auto", own: true,
			value: into(&d.S3.Addressing, oneOf("auto", "path", "virtual")),
			help:  "Name the bucket in the `path`, or in the host (`virtual`). With `auto`, any server but Amazon's gets paths.",
		},
		{
			flag: "s3-requester-pays", key: "s3.requester-pays", def: "false", own: true,
			value: into(&d.S3.RequesterPays, boolean),
			help:  "Agree to pay for requests to a Requester Pays bucket.",
		},
		{
			flag: "s3-sse", key: "s3.sse", def: noEncryption, own: true,
			value: into(&d.S3.Encryption, oneOf(noEncryption, "aes256", "aws:kms", "aws:kms:dsse")),
			help:  "Have the server encrypt new objects with `AES256`, `aws:kms` or `aws:kms:dsse`, in place of the bucket's `default`.",
		},
		{
			flag: "s3-sse-kms-key-id", key: "s3.sse-kms-key-id", own: true,
			value: into(&d.S3.KMSKey, label),
			help:  "KMS key for new objects. It implies `--s3-sse=aws:kms`.",
		},
		{
			flag: "s3-list-metadata", key: "s3.list-metadata", def: "false", own: true,
			value: into(&d.S3.ListMetadata, boolean),
			help:  "Have a listing ask for each object whose metadata the server leaves out. `--posix-metadata` and `--enable-xattrs` imply it.",
		},
		{
			flag: "s3-unconditional-writes", key: "s3.unconditional-writes", def: "false", own: true,
			value: into(&d.S3.Unconditional, boolean),
			help:  "Write to a server that ignores conditions. One client can then overwrite another's file, and neither is told.",
		},
	}
}

const noEncryption = "default"

// onlyCloudStorage is the flags that mean nothing on S3.
var onlyCloudStorage = strings.Fields(`
	key-file token-url reuse-token-from-url billing-project grpc-path-strategy experimental-grpc-conn-pool-size experimental-enable-grpc-metrics
	enable-hns enable-empty-managed-folders implicit-dirs enable-standard-symlinks enable-rapid-appends finalize-file-for-rapid`)

func (l *loader) resolveS3() error {
	s := &l.S3
	s.ListMetadata = s.ListMetadata || l.FileSystem.PosixMetadata || l.FileSystem.Xattrs
	switch s.Encryption {
	case noEncryption:
		s.Encryption = ""
	case "aes256":
		s.Encryption = "AES256"
		if s.KMSKey != "" {
			return l.given["s3-sse"].invalid(errors.New("that takes no key; use aws:kms, or leave out --s3-sse-kms-key-id"))
		}
	}
	return nil
}

// applySource takes the directory from the source, and names the options that mean nothing for its store.
func (l *loader) applySource(source Source) error {
	if s := l.given["only-dir"]; source.Dir != "" && l.FileSystem.OnlyDir != "" && l.FileSystem.OnlyDir != source.Dir {
		return fmt.Errorf("%s%s names another directory than %s; give only one of them", s.place, s.name, bucket.URL(source.Bucket, source.Dir))
	}
	l.FileSystem.OnlyDir = cmp.Or(source.Dir, l.FileSystem.OnlyDir)
	if source.Bucket == "" {
		return nil
	}
	var ignored []string
	onS3, store := bucket.IsS3(source.Bucket), "Cloud Storage"
	for _, o := range known().options {
		s, given := l.given[o.flag]
		foreign := strings.HasPrefix(o.flag, s3FlagPrefix)
		if onS3 {
			foreign = slices.Contains(onlyCloudStorage, o.flag) || o.flag == "client-protocol" && l.Connection.Protocol == GRPC
		}
		if given && foreign && !o.value.same(s.text, o.def) {
			ignored = append(ignored, s.name)
		}
	}
	if onS3 {
		store, l.FileSystem.ImplicitDirs, l.FileSystem.StandardSymlinks = "S3", true, true
	}
	if len(ignored) > 0 {
		l.warnings = append(l.warnings, "ignoring options that mean nothing on "+store+": "+strings.Join(ignored, ", "))
	}
	return nil
}
