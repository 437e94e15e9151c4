package main

import (
	"encoding/binary"
	"fmt"
	"path"
	"strings"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const (
	bucketName  = "data"
	filesPerDir = 200

	// A shard of weights starts with a safetensors header of headerBytes, which describes tensorsPerShard tensors.
	headerBytes     = 4 << 10
	tensorsPerShard = 32
)

// layout is how a data set's files are named. A mount may treat files differently by their names.
type layout int

const (
	samples  layout = iota // Images, with filesPerDir in each directory.
	labels                 // Each is named like the sample that it describes.
	hashed                 // All files are in one directory, and their names look like hashes.
	oneModel               // A single file of weights, in no directory.
	shards                 // A model in safetensors shards.
	archives               // Numbered tar files.
	parquet                // The numbered parts of a table.
)

// dataset is the files of a workload, which all have one size.
type dataset struct {
	layout
	files int
	size  int64
}

// top is the file or directory that the loads are given.
func (d dataset) top() string {
	if d.layout == oneModel {
		return "model.gguf"
	}
	return "set"
}

// name returns the path of a file, relative to top.
func (d dataset) name(i int) string {
	switch d.layout {
	case labels:
		return strings.TrimSuffix(sampleName(i), ".jpg") + ".json"
	case hashed:
		return fmt.Sprintf("%08x.jpg", uint32(i)*2654435761) // An odd multiplier never repeats a name.
	case oneModel:
		return ""
	case shards:
		return fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, d.files)
	case archives:
		return fmt.Sprintf("train-%06d.tar", i)
	case parquet:
		return fmt.Sprintf("part-%05d.parquet", i)
	default:
		return sampleName(i)
	}
}

func sampleName(i int) string { return fmt.Sprintf("n%05d/sample_%08d.jpg", i/filesPerDir, i) }

func (d dataset) bytes() int64 { return int64(d.files) * d.size }

// scaled changes the size of a model's files, and the number of any other files.
func (d dataset) scaled(by float64) dataset {
	if d.layout == oneModel || d.layout == shards {
		d.size = scaledSize(d.size, by)
	} else {
		d.files = max(int(float64(d.files)*by), 1)
	}
	return d
}

// scaledSize returns a multiple of tensorBytes, which is the largest unit that a load works in.
func scaledSize(size int64, by float64) int64 {
	return max(int64(float64(size)*by)/tensorBytes, 1) * tensorBytes
}

func (d dataset) fill(b *gcssim.Bucket) (objects []*gcssim.Object) {
	var head []byte
	if d.layout == shards {
		head = safetensorsHeader(d.size)
	}
	for i := range d.files {
		objects = append(objects, b.PutSyntheticWithHead(path.Join(d.top(), d.name(i)), head, d.size))
	}
	return objects
}

// safetensorsHeader divides the rest of a file into equal tensors of 32-bit integers, for which any bytes are valid.
func safetensorsHeader(fileSize int64) []byte {
	each := (fileSize - headerBytes) / tensorsPerShard
	var entries []string
	for i := range int64(tensorsPerShard) {
		entries = append(entries, fmt.Sprintf(`"layer%d":{"dtype":"I32","shape":[%d],"data_offsets":[%d,%d]}`, i, each/4, i*each, (i+1)*each))
	}
	const textBytes = headerBytes - 8
	return fmt.Appendf(binary.LittleEndian.AppendUint64(nil, textBytes), "%-*s", textBytes, "{"+strings.Join(entries, ",")+"}")
}
