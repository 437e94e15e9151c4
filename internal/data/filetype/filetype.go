// Package filetype tells from a file's name and first bytes how programs use it.
package filetype

import (
	"bytes"
	"encoding/binary"
	"net/http"
	"slices"
	"strings"
)

// HeadBytes is how much of a file's start Of looks at.
const HeadBytes = 512

// Type is a class of file formats.
type Type uint8

// The types.
const (
	Other   Type = iota
	Weights      // a model's, which are read whole and never edited in place
	Indexed      // is read in parts through an index, and may be edited in place, as a database is
	Log          // may grow while others follow it
)

// maxSafetensorsHeader is the format's own limit.
const maxSafetensorsHeader = 100_000_000

// signature recognises a format by its first bytes, whatever its file is called.
type signature func(head []byte) bool

// formats says how each type is recognised. A name is in lower case, and has the form *END or *WORD*END.
var formats = []struct {
	is         Type
	signatures []signature
	names      []string
}{
	{
		Weights,
		[]signature{magic(0, "GGUF"), isSafetensors},
		strings.Fields(`*.ckpt *.distcp *.engine *.ggml *.gguf *.nemo *.onnx *.onnx_data *.pdparams *.plan *.pt *.pth *.safetensors *.tflite
			*ggml*.bin *model*.bin *weights*.bin *ggml*.msgpack *model*.msgpack *weights*.msgpack`),
	},
	{
		Indexed, // The signatures are those of SQLite, HDF5, DuckDB and LMDB.
		[]signature{magic(0, "SQLite format 3\x00"), magic(0, "\x89HDF\r\n\x1a\n"), magic(8, "DUCK"), magic(16, "\xde\xc0\xef\xbe")},
		strings.Fields(`*.arrow *.db *.feather *.h5 *.hdf5 *.jar *.lance *.nc *.npz *.orc *.parquet *.sqlite *.tif *.tiff *.whl *.zip`),
	},
	{Log, []signature{isText}, strings.Fields(`*.err *.log *.out *tfevents*`)},
}

// Of goes by head, the file's first bytes, where they are conclusive, and otherwise by its name. head may be nil.
func Of(name string, head []byte) Type {
	for _, f := range formats {
		if slices.ContainsFunc(f.signatures, func(matches signature) bool { return matches(head) }) {
			return f.is
		}
	}
	name = strings.ToLower(name)
	for _, f := range formats {
		if slices.ContainsFunc(f.names, func(pattern string) bool { return nameMatches(pattern, name) }) {
			return f.is
		}
	}
	return Other
}

// nameMatches is path.Match for the forms in the table. It is much faster, and every open of a large file calls it.
func nameMatches(pattern, name string) bool {
	cut := strings.LastIndexByte(pattern, '*')
	return strings.HasSuffix(name, pattern[cut+1:]) && strings.Contains(name, strings.TrimPrefix(pattern[:cut], "*"))
}

func magic(offset int, want string) signature {
	return func(head []byte) bool { return bytes.HasPrefix(head[min(offset, len(head)):], []byte(want)) }
}

// isSafetensors looks for the length of a JSON header, and then for its start.
func isSafetensors(head []byte) bool {
	return len(head) > 8 && binary.LittleEndian.Uint64(head) <= maxSafetensorsHeader && bytes.HasPrefix(head[8:], []byte(`{"`))
}

func isText(head []byte) bool {
	return len(head) > 0 && strings.HasPrefix(http.DetectContentType(head), "text/")
}

// IsLog reports whether a file that is being written from its start is of use in part. Lines of text under a name that says
// nothing count only if the file is slow, since a program that saves a document does not pause.
func IsLog(name string, head []byte, slow bool) bool {
	byName, name := Of(name, nil), strings.ToLower(name)
	named := func(words ...string) bool {
		return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(name, word) })
	}
	switch {
	case Of(name, head) != Log:
		return false
	case byName == Log:
		return isText(head) || named("tfevents")
	case byName != Other || strings.HasSuffix(name, ".json") || !bytes.ContainsAny(head, "\r\n"):
		return false
	}
	return named("log", "stdout", "stderr") || slow && !named("checkpoint", "ckpt", "model", "state")
}
