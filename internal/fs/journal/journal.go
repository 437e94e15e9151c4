// Package journal keeps records in two files in memory, so that they outlive the process that wrote them.
//
// One file is current. It starts with a header, followed by records. A rewrite fills the other file and writes its header last.
// So a crash at any moment leaves one whole journal, which lacks only the records that were being written.
//
// A full record is a gob value. It can hold any changes, but nothing else may use the journal while it is written. A brief record
// holds one of the frequent changes, and any number of goroutines can add those at once, with no lock and no system call.
//
// It has no lock: its caller keeps Log.Add from running during any method of Journal.
package journal

import (
	"bytes"
	"encoding/binary"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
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

// Journal holds full records of type R, and brief ones. Fields may be added to R without a new format.
type Journal[R any] struct {
	Log
	files   Files
	current int
	head    head
	out     *gob.Encoder // It writes to encoded, and is nil until the first rewrite.
	encoded bytes.Buffer
	limit   int64 // Past this size a rewrite is due.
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

// Replay passes on each whole record, oldest first. applyBrief decodes its record from the Codec.
func (j *Journal[R]) Replay(applyFull func(*R), applyBrief func(Kind, *Codec)) error {
	if j.head.Rewrite == 0 {
		return nil
	}
	var encoded bytes.Buffer
	in := gob.NewDecoder(&encoded)
	err := readFrames(j.files[j.current], func(kind Kind, body []byte) error {
		if kind != full {
			c := &Codec{data: body, decoding: true}
			applyBrief(kind, c)
			return c.finish()
		}
		encoded.Write(body)
		var record R
		err := in.Decode(&record)
		if err == nil {
			applyFull(&record)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("cannot read the mount's journal: %w", err)
	}
	return nil
}

// Rewrite replaces all records with those that fill appends.
func (j *Journal[R]) Rewrite(fill func() error) error {
	err := j.rewrite(fill)
	if err != nil {
		j.unmap()
	}
	return err
}

func (j *Journal[R]) rewrite(fill func() error) error {
	old, fresh := j.files[j.current], j.files[1-j.current]
	j.unmap()
	err := fresh.Truncate(0)
	if err != nil {
		return err
	}
	j.file, j.out = fresh, gob.NewEncoder(&j.encoded)
	j.end.Store(headBytes)
	err = fill()
	if err != nil {
		return err
	}
	j.limit = 2*j.end.Load() + spareBytes
	err = j.resize(j.limit)
	if err != nil {
		return err
	}
	h := head{Format: j.head.Format, Rewrite: j.head.Rewrite + 1}
	err = binary.Write(io.NewOffsetWriter(fresh, 0), binary.LittleEndian, h)
	if err != nil {
		return err
	}
	j.current, j.head = 1-j.current, h
	return old.Truncate(0)
}

// NeedsRewrite is true at first, after an error, and once the journal has doubled since the last rewrite and grown by
// spareBytes more. Rewriting only then costs no more than the appends between two rewrites.
func (j *Journal[R]) NeedsRewrite() bool { return j.mapped == nil || j.end.Load() > j.limit }

// Append adds a full record. It must not be called before the first rewrite, nor between an error and the next.
func (j *Journal[R]) Append(record *R) error {
	defer j.encoded.Reset()
	err := j.out.Encode(record)
	if err != nil {
		j.unmap()
		return err
	}
	return j.growAndWrite(full, j.encoded.Bytes())
}

// AppendBrief adds a brief record. Unlike Log.Add, it makes room for it.
func (j *Journal[R]) AppendBrief(kind Kind, record Brief) error {
	c := encode(record)
	defer c.release()
	return j.growAndWrite(kind, c.data)
}

// CaughtUp says that the deferred changes have been written, or that the attempt has failed.
func (j *Journal[R]) CaughtUp() { j.deferred.Store(0) }

var errDamaged = errors.New("a record is damaged")
