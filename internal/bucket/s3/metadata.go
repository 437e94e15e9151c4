package s3

import (
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"maps"
	"mime"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// Package format names metadata as Cloud Storage's tools do. Here it is translated to what s3fs and rclone write.

// The names of headers, after x-amz-meta-.
const (
	headerMtime = "mtime" // seconds since 1970, with a fraction
	headerMode  = "mode"  // in decimal, with the bits of the file's type
	headerUID   = "uid"
	headerGID   = "gid"

	ownPrefix = "cistern-"
	// headerTarget repeats a symlink's body, which saves a download.
	headerTarget = ownPrefix + "target"
	// headerWriteID tells the result of one write from any other object, even one with the same bytes and time.
	headerWriteID = ownPrefix + "write"
	// hexPrefix starts a key that no header could keep, or that has another meaning.
	hexPrefix = ownPrefix + "x-"
)

// maxTargetHeader leaves room for other metadata within S3's 2 KiB.
const maxTargetHeader = 512

const directoryType = "application/x-directory"

var (
	plainKey   = regexp.MustCompile(`^[a-z0-9_.-]+$`)
	plainValue = regexp.MustCompile(`^[!-~]+( [!-~]+)*$`)
)

func hasOwnMeaning(header string) bool {
	return slices.Contains([]string{headerMtime, headerMode, headerUID, headerGID}, header) || strings.HasPrefix(header, ownPrefix)
}

func isSymlink(metadata map[string]string) bool { return metadata[format.KeyIsSymlink] == "true" }

// toHeaders returns the metadata of the object called name, as it is sent.
func toHeaders(name string, metadata map[string]string) map[string]string {
	headers := make(map[string]string, len(metadata))
	for key, value := range metadata {
		switch key {
		case format.KeyMtime:
			t, err := time.Parse(time.RFC3339Nano, value)
			if err == nil {
				headers[headerMtime] = secondsText(format.Nanos(t))
			}
		case format.KeyUID:
			headers[headerUID] = value
		case format.KeyGID:
			headers[headerGID] = value
		case format.KeyTarget:
			if len(value) <= maxTargetHeader {
				headers[headerTarget] = encodeValue(value)
			}
		case format.KeyMode, format.KeyIsSymlink:
			headers[headerMode] = strconv.FormatInt(modeOf(name, metadata), 10)
		default:
			if !plainKey.MatchString(key) || hasOwnMeaning(key) {
				key = hexPrefix + hex.EncodeToString([]byte(key))
			}
			headers[key] = encodeValue(value)
		}
	}
	return headers
}

func modeOf(name string, metadata map[string]string) int64 {
	permissions := format.ParseOwner(metadata).Mode
	if permissions < 0 {
		permissions = 0o777
	}
	switch {
	case strings.HasSuffix(name, "/"):
		return unix.S_IFDIR | permissions
	case isSymlink(metadata):
		return unix.S_IFLNK | permissions
	}
	return unix.S_IFREG | permissions
}

// fromHeaders undoes toHeaders. It takes names in any letter case.
func fromHeaders(name string, headers map[string]string) map[string]string {
	if len(headers) == 0 {
		return nil
	}
	metadata, translated := make(map[string]string, len(headers)), map[string]string{}
	for key, value := range headers {
		switch key = strings.ToLower(key); key {
		case headerMtime:
			if nanos, valid := parseTime(value); valid {
				translated[format.KeyMtime] = format.MtimeText(nanos)
			}
		case headerUID:
			translated[format.KeyUID] = value
		case headerGID:
			translated[format.KeyGID] = value
		case headerTarget:
			translated[format.KeyTarget] = decodeValue(value)
		case headerMode:
			addMode(translated, name, value)
		case headerWriteID:
		default:
			if digits, found := strings.CutPrefix(key, hexPrefix); found {
				decoded, _ := hex.DecodeString(digits)
				key = string(decoded)
			}
			metadata[key] = decodeValue(value)
		}
	}
	if !isSymlink(translated) {
		delete(translated, format.KeyTarget)
	}
	maps.Copy(metadata, translated)
	return metadata
}

// addMode reads s3fs's decimal mode, or rclone's octal one. The bits of the type tell them apart.
func addMode(metadata map[string]string, name, text string) {
	types := []uint64{unix.S_IFREG, unix.S_IFLNK}
	if strings.HasSuffix(name, "/") {
		types = []uint64{unix.S_IFDIR}
	}
	for _, base := range []int{10, 8} {
		mode, err := strconv.ParseUint(text, base, 16)
		if err != nil || !slices.Contains(types, mode&unix.S_IFMT) {
			continue
		}
		format.Owner{Mode: int64(mode & 0o777), UID: -1, GID: -1}.AddTo(metadata)
		if mode&unix.S_IFMT == unix.S_IFLNK {
			metadata[format.KeyIsSymlink] = "true"
		}
		return
	}
}

func secondsText(nanos int64) string {
	sign := ""
	if nanos < 0 {
		sign, nanos = "-", -nanos
	}
	return strings.TrimSuffix(fmt.Sprintf("%s%d.%09d", sign, nanos/1e9, nanos%1e9), ".000000000")
}

func parseTime(text string) (nanos int64, valid bool) {
	since, err := time.ParseDuration(text + "s")
	if err == nil {
		return int64(since), true
	}
	t, err := time.Parse(time.RFC3339Nano, text)
	return format.Nanos(t), err == nil
}

// encodeValue follows RFC 2047, as S3 does. The standard library's encoder would leave spaces for HTTP to trim.
func encodeValue(value string) string {
	if value == "" || plainValue.MatchString(value) && !strings.Contains(value, "=?") {
		return value
	}
	return "=?UTF-8?B?" + base64.StdEncoding.EncodeToString([]byte(value)) + "?="
}

func decodeValue(value string) string {
	decoded, err := new(mime.WordDecoder).DecodeHeader(value)
	if err != nil {
		return value
	}
	return decoded
}
