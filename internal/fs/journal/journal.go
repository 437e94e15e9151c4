// Package journal keeps records in two files in memory, so that they outlive the process that wrote them.
//
// One file is current. It starts with a header, followed by a stream of gob values. A rewrite fills the other file and writes its
// header last. So a crash at any moment leaves one whole journal, in which only the last record may be cut short.
//
// It has no lock: its caller orders the writes.
package journal

import (
	"encoding/binary"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// Files are the two files of a journal.
type Files [2]*os.File

// head is the header of each file. It is missing or zero while the file is being filled.
type head struct {
	Format  uint64
	Rewrite uint64 // The higher one is current.
}

const (
	headBytes  = 16
	spareBytes = 4 << 20
)

// NewFiles returns an empty journal.
func NewFiles() (files Files, err error) {
	for i := range files {
		fd, err := unix.MemfdCreate("cistern-journal", unix.MFD_CLOEXEC)
		if err != nil {
			return files, fmt.Errorf("cannot make a file in memory: %w", err)
		}
		files[i] = os.NewFile(uintptr(fd), "journal")
	}
	return files, nil
}

// Journal holds records of type R. Fields may be added to R without a new format.
type Journal[R any] struct {
	files   Files
	current int
	head    head
	out     *gob.Encoder // It is nil until the first rewrite.
	end     *io.OffsetWriter
	kept    int64 // This was the size after the last rewrite.
}

// Open refuses a journal that was written in another format.
func Open[R any](files Files, format uint64) (*Journal[R], error) {
	j := &Journal[R]{files: files, head: head{Format: format}}
	for i, file := range files {
		var h head
		_ = binary.Read(io.NewSectionReader(file, 0, headBytes), binary.LittleEndian, &h) // An empty file has no head.
		if h.Rewrite > j.head.Rewrite {
			j.current, j.head = i, h
		}
	}
	if j.head.Format != format {
		return nil, fmt.Errorf("the mount keeps its state in format %d, and this program knows format %d", j.head.Format, format)
	}
	return j, nil
}

// Replay passes each whole record to apply, oldest first.
func (j *Journal[R]) Replay(apply func(*R)) error {
	if j.head.Rewrite == 0 {
		return nil
	}
	in := gob.NewDecoder(io.NewSectionReader(j.files[j.current], headBytes, math.MaxInt64-headBytes))
	for {
		var record R
		err := in.Decode(&record)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("cannot read the mount's journal: %w", err)
		}
		apply(&record)
	}
}

// Rewrite replaces all records. It must be called before the first Append, and after an Append that has failed.
func (j *Journal[R]) Rewrite(records iter.Seq[*R]) error {
	old, fresh := j.files[j.current], j.files[1-j.current]
	err := fresh.Truncate(0)
	if err != nil {
		return err
	}
	end := io.NewOffsetWriter(fresh, headBytes)
	out := gob.NewEncoder(end)
	for record := range records {
		err = out.Encode(record)
		if err != nil {
			return err
		}
	}
	h := head{Format: j.head.Format, Rewrite: j.head.Rewrite + 1}
	err = binary.Write(io.NewOffsetWriter(fresh, 0), binary.LittleEndian, h)
	if err != nil {
		return err
	}
	j.current, j.head, j.out, j.end = 1-j.current, h, out, end
	j.kept = j.size()
	return old.Truncate(0)
}

func (j *Journal[R]) size() int64 {
	size, _ := j.end.Seek(0, io.SeekCurrent) // It fails only for a place before the start.
	return size
}

// Outgrown reports whether the journal has doubled since the last rewrite, and grown by spareBytes more. Rewriting only then
// costs no more than the appends between two rewrites.
func (j *Journal[R]) Outgrown() bool { return j.size() > 2*j.kept+spareBytes }

// Append adds a record.
func (j *Journal[R]) Append(record *R) error { return j.out.Encode(record) }
