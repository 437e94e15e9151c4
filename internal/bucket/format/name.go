package format

import (
	"errors"
	"strings"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// MaxName is the longest name in a directory, as on other Linux file systems.
const MaxName = 255

// ShadowSuffix ends the name of a file whose own name a directory has. No object name can hold it.
const ShadowSuffix = "\n"

// Why a name cannot be given to an object.
var (
	ErrNameTooLong = errors.New("name too long")
	ErrBadName     = errors.New("not a valid object name")
)

// Mappable reports whether one segment of an object name can be a name in a directory.
func Mappable(segment string) bool {
	return segment != "" && segment != "." && segment != ".." && len(segment) <= MaxName && !strings.ContainsAny(segment, "/\x00")
}

// ObjectName returns the object behind the file called name in dir, which is "" or ends in a slash.
func ObjectName(dir, name string) string { return dir + strings.TrimSuffix(name, ShadowSuffix) }

// CheckName says whether the service would take the object, or with a final slash the directory.
func CheckName(object string, hierarchical bool) error {
	folder := object[:strings.LastIndexByte(object, '/')+1]
	switch {
	case len(object) > bucket.MaxNameBytes, hierarchical && len(folder) > bucket.MaxFolderBytes:
		return ErrNameTooLong
	case !utf8.ValidString(object), strings.ContainsAny(object, "\r\n"), strings.HasPrefix(object, ".well-known/acme-challenge/"):
		return ErrBadName
	}
	return nil
}

// AfterDir returns the first name that follows all those in a directory. "0" is the character after the slash.
func AfterDir(dir string) string { return strings.TrimSuffix(dir, "/") + "0" }

// SplitDir splits "a/b/" into "a/" and "b".
func SplitDir(dir string) (parent, name string) {
	dir = strings.TrimSuffix(dir, "/")
	cut := strings.LastIndexByte(dir, '/') + 1
	return dir[:cut], dir[cut:]
}
