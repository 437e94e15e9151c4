package journal

import (
	"encoding/binary"
	"io"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Kind says what a record holds.
type Kind uint8

// These are the kinds of records. All but the first are brief.
const (
	full Kind = iota
	ChangedNodes
	RepeatedLookup
	ChangedHandles
	MovedCursor
)

// Each record lies in a frame, which is one word and then the record, padded to whole words. The word holds the record's length,
// its kind and one of the states below. A writer takes its place, marks it as begun, copies the record, and marks it as whole.
// So a writer that dies leaves either zeros or a length, and the frames that others have written after it can still be found.
const (
	wordBytes              = 8
	kindShift, lengthShift = 8, 16
	stateMask              = 1<<kindShift - 1
	begun, whole           = 1, 2
)

// Log is the end of a journal, to which the tables add their brief records. It is safe for concurrent use.
//
// A table adds a record while it still holds the lock under which it made the change, so the records of one thing are in order.
// Any other change is deferred to the next full record. Until that is written, all later changes are deferred too, so
// the journal never holds a change without those that came before it.
type Log struct {
	file     *os.File
	mapped   []byte // It is nil before the first rewrite, and after an error.
	deferred atomic.Int64
	_        [64]byte // Every request reads the fields above, so they are kept out of the cache line that writers change.
	end      atomic.Int64
}

// Defer says that a table has a change for the next full record. The caller holds the lock that guards the change.
func (l *Log) Defer() { l.deferred.Add(1) }

// Deferred returns about how many changes wait for a full record. It is 0 only if none does.
func (l *Log) Deferred() int64 { return l.deferred.Load() }

// Add writes a brief record. If it reports false, the caller must defer the change.
func (l *Log) Add(kind Kind, record Brief) (added bool) {
	if l.Deferred() > 0 {
		return false
	}
	c := encode(record)
	defer c.release()
	return l.write(kind, c.data)
}

func frameBytes(length int) int64 { return wordBytes + int64(length+wordBytes-1)&^(wordBytes-1) }

// write reports false if the mapping has no room.
func (l *Log) write(kind Kind, body []byte) (written bool) {
	size := frameBytes(len(body))
	end := l.end.Add(size)
	if end > int64(len(l.mapped)) {
		return false
	}
	frame := l.mapped[end-size : end]
	word, label := (*atomic.Uint64)(unsafe.Pointer(&frame[0])), uint64(len(body))<<lengthShift|uint64(kind)<<kindShift
	word.Store(label | begun)
	copy(frame[wordBytes:], body)
	word.Store(label | whole)
	return true
}

// The methods below require that nothing else uses the Log.

func (l *Log) growAndWrite(kind Kind, body []byte) error {
	if needed := l.end.Load() + frameBytes(len(body)); needed > int64(len(l.mapped)) {
		err := l.resize(2 * needed)
		if err != nil {
			return err
		}
	}
	l.write(kind, body)
	return nil
}

// resize sets the file's size, and maps all of it. Only the pages that are written take memory.
func (l *Log) resize(size int64) error {
	l.unmap()
	err := l.file.Truncate(size)
	if err != nil {
		return err
	}
	l.mapped, err = unix.Mmap(int(l.file.Fd()), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return err
}

func (l *Log) unmap() {
	_ = unix.Munmap(l.mapped) // It fails only if nothing is mapped.
	l.mapped = nil
}

// readFrames passes each whole record of a file to visit.
func readFrames(file *os.File, visit func(Kind, []byte) error) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	rest := make([]byte, max(info.Size()-headBytes, 0))
	_, err = io.ReadFull(io.NewSectionReader(file, headBytes, int64(len(rest))), rest)
	for err == nil && len(rest) >= wordBytes {
		word := binary.NativeEndian.Uint64(rest)
		length, state := int(word>>lengthShift), word&stateMask
		if frameBytes(length) > int64(len(rest)) || word != 0 && state != begun && state != whole {
			return errDamaged
		}
		if state == whole {
			err = visit(Kind(word>>kindShift), rest[wordBytes:][:length])
		}
		rest = rest[frameBytes(length):]
	}
	return err
}
