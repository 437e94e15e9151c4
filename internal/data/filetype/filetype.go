// Package filetype tells from a file's name and first bytes how programs use it.
package filetype

import (
	"bytes"
	"encoding/binary"
	"net/http"
	"path"
	"slices"
	"strings"
)

// HeadBytes is how much of a file's start Of looks at.
const HeadBytes = 512

// Type is a class of file formats.
type Type uint8

// The types.
const (
	Other    Type = iota
	Weights       // a model's, which are read whole and never edited in place
	Database      // is edited in place while others have it open
	Log           // may grow while others follow it
)

// maxSafetensorsHeader is the format's own limit.
const maxSafetensorsHeader = 100_000_000

var (
	weightsExtensions = []string{
		".ckpt", ".distcp", ".engine", ".ggml", ".gguf", ".nemo", ".onnx", ".onnx_data", ".pdparams", ".plan", ".pt", ".pth", ".safetensors", ".tflite",
	}
	// Files of all kinds have these extensions, so the rest of the name must say that they hold a model.
	sharedExtensions = []string{".bin", ".msgpack"}
	weightsWords     = []string{"ggml", "model", "weights"}
	logExtensions    = []string{".err", ".log", ".out"}
)

// signatures are the bytes by which a format is known, whatever its file is called.
var signatures = []struct {
	offset int
	magic  string
	is     Type
}{
	{0, "GGUF", Weights},
	{0, "SQLite format 3\x00", Database},
	{0, "\x89HDF\r\n\x1a\n", Database},
	{8, "DUCK", Database},
	{16, "\xde\xc0\xef\xbe", Database}, // LMDB
}

// Of goes by head, the file's first bytes, where they are conclusive, and otherwise by its name. head may be nil.
func Of(name string, head []byte) Type {
	for _, s := range signatures {
		if bytes.HasPrefix(head[min(s.offset, len(head)):], []byte(s.magic)) {
			return s.is
		}
	}
	switch {
	case isSafetensors(head):
		return Weights
	case len(head) > 0 && strings.HasPrefix(http.DetectContentType(head), "text/"):
		return Log
	}
	return ofName(strings.ToLower(name))
}

// isSafetensors looks for the length of a JSON header, and then for its start.
func isSafetensors(head []byte) bool {
	return len(head) > 8 && binary.LittleEndian.Uint64(head) <= maxSafetensorsHeader && bytes.HasPrefix(head[8:], []byte(`{"`))
}

func ofName(name string) Type {
	extension := path.Ext(name)
	namesModel := slices.ContainsFunc(weightsWords, func(word string) bool { return strings.Contains(name, word) })
	switch {
	case slices.Contains(weightsExtensions, extension), slices.Contains(sharedExtensions, extension) && namesModel:
		return Weights
	case slices.Contains(logExtensions, extension), strings.Contains(name, "tfevents"):
		return Log
	}
	return Other
}
