// Package format says how files are stored as objects, in the ways of gcsfuse and gcloud.
// docs/semantics.md describes the same to users.
package format

import (
	"maps"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// Keys of custom metadata.
const (
	KeyMtime = "gcsfuse_mtime"
	KeyMode  = "goog-reserved-posix-mode"
	KeyUID   = "goog-reserved-posix-uid"
	KeyGID   = "goog-reserved-posix-gid"

	// KeyUnixMtime is gcloud's, and counts where KeyMtime is absent.
	KeyUnixMtime = "goog-reserved-file-mtime"

	keyRcloneMtime = "mtime"

	// A symlink has its target in KeyTarget. With KeyIsSymlink, its body holds it too.
	KeyTarget    = "gcsfuse_symlink_target"
	KeyIsSymlink = "goog-reserved-file-is-symlink"
)

// MaxTarget is the longest target of a symlink that Linux takes.
const MaxTarget = 4095

// Mtime returns an object's modification time, in nanoseconds since 1970.
func Mtime(o *bucket.Object) int64 {
	if t, stored := storedMtime(o); stored {
		return Nanos(t)
	}
	return Nanos(o.Updated)
}

// HasMtime reports whether an object's metadata holds its time, which any update would otherwise move.
func HasMtime(o *bucket.Object) bool {
	_, stored := storedMtime(o)
	return stored
}

func storedMtime(o *bucket.Object) (_ time.Time, stored bool) {
	if text, ok := o.Metadata[KeyMtime]; ok {
		if t, err := time.Parse(time.RFC3339Nano, text); err == nil {
			return t, true
		}
	}
	if text, ok := o.Metadata[KeyUnixMtime]; ok {
		if seconds, err := strconv.ParseInt(text, 10, 40); err == nil {
			return time.Unix(seconds, 0), true
		}
	}
	return time.Time{}, false
}

// SetMtime sets the time, and removes those that other tools have stored, which those tools would otherwise keep using.
func SetMtime(metadata map[string]string, nanos int64) {
	metadata[KeyMtime] = MtimeText(nanos)
	delete(metadata, KeyUnixMtime)
	_, err := time.Parse(time.RFC3339Nano, metadata[keyRcloneMtime])
	if err == nil {
		delete(metadata, keyRcloneMtime)
	}
}

// Nanos is t in nanoseconds since 1970, held to the years from 1678 to 2262 that those can count.
func Nanos(t time.Time) int64 { return max(int64(t.Sub(time.Unix(0, 0))), math.MinInt64+1) }

// MtimeText is the value of KeyMtime.
func MtimeText(nanos int64) string { return time.Unix(0, nanos).UTC().Format(time.RFC3339Nano) }

// Symlink reports whether o is a symlink. An empty target means that it must be read from the body.
func Symlink(o *bucket.Object) (target string, ok bool) {
	target, legacy := o.Metadata[KeyTarget]
	if o.Metadata[KeyIsSymlink] == "true" && o.Size > 0 && o.Size <= MaxTarget {
		if !o.HasCRC32C() || int64(len(target)) != o.Size || checksum.Of([]byte(target)) != o.Checksum {
			target = ""
		}
		return target, true
	}
	if !legacy || target == "" || len(target) > MaxTarget || strings.ContainsRune(target, 0) {
		return "", false
	}
	return target, true
}

// NewSymlink returns the metadata and body of a symlink. The legacy form has no body.
func NewSymlink(target string, standard bool) (metadata map[string]string, body string) {
	if standard {
		return map[string]string{KeyTarget: target, KeyIsSymlink: "true"}, target
	}
	return map[string]string{KeyTarget: target}, ""
}

// Owner is the POSIX metadata of one object. A field that is not set is -1.
type Owner struct{ Mode, UID, GID int64 }

// NoOwner leaves everything to the mount's options.
var NoOwner = Owner{-1, -1, -1}

// ParseOwner keeps only permission bits: a bucket must not be able to supply a setuid program.
func ParseOwner(metadata map[string]string) Owner {
	number := func(key string, base int) int64 {
		n, err := strconv.ParseUint(metadata[key], base, 32)
		if err != nil || n == math.MaxUint32 {
			return -1
		}
		return int64(n)
	}
	o := Owner{number(KeyMode, 8), number(KeyUID, 10), number(KeyGID, 10)}
	if o.Mode > 0 {
		o.Mode &= 0o777
	}
	return o
}

// AddTo writes the fields that are set.
func (o Owner) AddTo(metadata map[string]string) {
	if o.Mode >= 0 {
		metadata[KeyMode] = strconv.FormatInt(0o1000|o.Mode&0o777, 8)[1:]
	}
	if o.UID >= 0 {
		metadata[KeyUID] = strconv.FormatInt(o.UID, 10)
	}
	if o.GID >= 0 {
		metadata[KeyGID] = strconv.FormatInt(o.GID, 10)
	}
}

// Reserved reports whether key belongs to a format, and so is no extended attribute.
func Reserved(key string) bool {
	return strings.HasPrefix(key, "gcsfuse_") || strings.HasPrefix(key, "goog-reserved-")
}

// Xattrs returns the custom metadata that belongs to no format, or nil.
func Xattrs(metadata map[string]string) map[string]string {
	own := maps.Clone(metadata)
	maps.DeleteFunc(own, func(key, _ string) bool { return Reserved(key) || key == "" || strings.ContainsRune(key, 0) })
	if len(own) == 0 {
		return nil
	}
	return own
}
