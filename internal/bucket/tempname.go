package bucket

import (
	"crypto/rand"
	"encoding/hex"
	"regexp"
	"strings"
)

// TempDir holds locks, and the markers by which temporary objects are found after a crash. No file's content lies there.
// It is not gcsfuse's, which deletes whatever has been there for half an hour.
const TempDir = ".cistern_tmp/"

const (
	tempMark    = ".cistern_tmp_"
	rescuedMark = ".cistern_own_" // as long as tempMark
	idDigits    = 16
	tempSuffix  = len(tempMark) + idDigits
	// maxBaseBytes is the limit on the last segment of a name in a hierarchical bucket.
	maxBaseBytes = MaxNameBytes - MaxFolderBytes
)

var tempPattern = regexp.MustCompile(regexp.QuoteMeta(tempMark) + `[0-9a-f]{16}$`)

// NewID returns 16 random hex digits.
func NewID() string {
	var random [idDigits / 2]byte
	_, _ = rand.Read(random[:])
	return hex.EncodeToString(random[:])
}

// NewTempName returns a name for a temporary object that holds bytes of a file. It starts with the file's
// name, so that a right by prefix covers both alike. Only a name near the limit of length is cut short.
func NewTempName(file string) string { return besideFile(file, tempMark) }

// NewRescuedName is NewTempName for an object that stays, and holds content that lost a conflict over the file's name.
func NewRescuedName(file string) string { return besideFile(file, rescuedMark) }

func besideFile(file, mark string) string {
	base := strings.LastIndexByte(file, '/') + 1
	keep := min(len(file), MaxNameBytes-tempSuffix, base+maxBaseBytes-tempSuffix)
	return strings.ToValidUTF8(file[:keep], "") + mark + NewID()
}

// IsTemp reports whether a name is of the kind that NewTempName returns. A mount shows no such name.
func IsTemp(name string) bool {
	return len(name) >= tempSuffix && strings.HasPrefix(name[len(name)-tempSuffix:], tempMark) && tempPattern.MatchString(name)
}

// FileOfTemp undoes NewTempName, unless that had to cut the name short.
func FileOfTemp(name string) string { return name[:max(len(name)-tempSuffix, 0)] }

// SplitTemp returns the random end of a temporary object's name, and what all those of its file start with.
func SplitTemp(name string) (prefix, id string) {
	return name[:len(name)-idDigits], name[len(name)-idDigits:]
}
