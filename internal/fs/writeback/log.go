package writeback

import (
	"bufio"
	"bytes"
	"cmp"
	"container/heap"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/data/rescue"
)

const (
	logName = "log"
	// minCompaction is the length from which a log is written anew, once it has doubled.
	minCompaction = 4 << 20
	maxLine       = 64 << 20
	sumDigits     = 8
)

// changeLog is the file of entries. Each line is a checksum and an entry in JSON. Queue.mu guards all but the syncs.
type changeLog struct {
	path       string
	size       int64
	compactAt  int64
	written    int64 // entries
	incomplete bool  // it lacks an entry that has taken effect

	file    atomic.Pointer[os.File]
	syncing sync.Mutex
	synced  atomic.Int64 // entries
	whole   atomic.Int64 // entries that are in the file
}

func encodeLine(line []byte, e *entry) []byte {
	text, _ := json.Marshal(e) // strings and numbers always encode
	return append(append(fmt.Appendf(line, "%08x ", checksum.Of(text)), text...), '\n')
}

// decodeLine returns nil for a line that is damaged.
func decodeLine(line []byte) *entry {
	sum, text, _ := bytes.Cut(line, []byte(" "))
	want, err := strconv.ParseUint(string(sum), 16, 32)
	e := new(entry)
	if err != nil || len(sum) != sumDigits || uint32(want) != checksum.Of(text) || json.Unmarshal(text, e) != nil {
		return nil
	}
	return e
}

// readLog passes on the entries up to the first that is damaged, as the last may be after a crash. It reports whether any follow that.
func readLog(path string, apply func(*entry)) (lost bool, err error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	defer file.Close()
	lines, damaged := bufio.NewScanner(file), false
	lines.Buffer(nil, maxLine)
	for lines.Scan() && !lost {
		e := decodeLine(lines.Bytes())
		damaged = damaged || e == nil
		lost = damaged && e != nil
		if !damaged {
			apply(e)
		}
	}
	return lost, bucket.Unless(lines.Err(), bufio.ErrTooLong)
}

// append writes over whatever a failed call has left.
func (l *changeLog) append(e *entry) error {
	line := encodeLine(nil, e)
	_, err := l.file.Load().WriteAt(line, l.size)
	if err != nil {
		return err
	}
	l.size += int64(len(line))
	l.written++
	l.whole.Store(l.written)
	return nil
}

// syncUpTo returns once so many entries are on the disk. Callers share one sync. A failure costs only safety against a power loss.
func (l *changeLog) syncUpTo(entries int64) {
	if l.synced.Load() >= entries {
		return
	}
	l.syncing.Lock()
	defer l.syncing.Unlock()
	if l.synced.Load() < entries {
		whole := l.whole.Load()
		_ = l.file.Load().Sync()
		l.synced.Store(whole)
	}
}

// rewrite replaces the log in one step.
func (l *changeLog) rewrite(entries iter.Seq[*entry]) error {
	file, err := os.OpenFile(l.path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	out, size := bufio.NewWriter(file), 0
	var line []byte
	for e := range entries {
		line = encodeLine(line[:0], e)
		_, _ = out.Write(line) // Flush reports it
		size += len(line)
	}
	err = errors.Join(out.Flush(), file.Sync())
	if err == nil {
		err = os.Rename(file.Name(), l.path)
	}
	if err != nil {
		return errors.Join(err, file.Close(), os.Remove(file.Name()))
	}
	syncDir(filepath.Dir(l.path))
	_ = l.file.Swap(file).Close() // a nil file gives only an error
	l.size, l.compactAt, l.incomplete = int64(size), max(2*int64(size), minCompaction), false
	return nil
}

func syncDir(path string) {
	dir, _ := os.Open(path)
	_ = dir.Sync() // a nil file gives only an error
	_ = dir.Close()
}

func (l *changeLog) close() {
	file := l.file.Load()
	_ = file.Sync()
	_ = file.Close()
}

// replay fills a new queue from its log.
func (q *Queue) replay() (lost bool, err error) {
	q.files.replaying = true
	defer func() { q.files.replaying = false }()
	return readLog(filepath.Join(q.dir.path, logName), q.apply)
}

// recover takes up the log, and starts it anew.
func (q *Queue) recover() error {
	lost, err := q.replay()
	if err != nil {
		return err
	}
	for _, c := range q.bySeq {
		c.sealed, c.tried, c.due = c.state != local, true, time.Time{}
		if q.opts.Inherit == "" && !c.pending() { // it concerns the open files of a mount that is gone
			q.drop(c)
		}
	}
	for e := q.runs.Front(); e != nil; e = e.Next() {
		heap.Init(&runAt(e).queued)
	}
	q.log = &changeLog{path: filepath.Join(q.dir.path, logName)}
	if lost {
		err = q.rescueUnknownFiles()
	}
	if err != nil {
		return err
	}
	return errors.Join(q.log.rewrite(q.entries), q.files.removeUnused())
}

// rescueUnknownFiles keeps the content that the lost part of a log has described.
func (q *Queue) rescueUnknownFiles() error {
	dir := rescue.Dir(q.opts.TempDir)
	files, err := os.ReadDir(q.files.dir)
	for _, f := range files {
		id, _ := strconv.ParseInt(f.Name(), 10, 64)
		info, statErr := f.Info()
		if err == nil && (statErr != nil || info.Size() > q.files.byID[id].end) {
			_, err = dir.Link(q.files.path(id), "unknown")
		}
	}
	q.opts.Log.Error("the write-back log is damaged, so its later changes are not sent; their files are among the rescued ones, without names",
		"queue", q.dir.path, "kept", dir.Path(""))
	return err
}

// The methods below require q.mu.

func (q *Queue) compactIfDue() {
	if l := q.log; l.size > l.compactAt || l.incomplete && q.waiting < fewChanges {
		err := q.call("queue-compact", func() error { return l.rewrite(q.entries) })
		if err != nil {
			l.compactAt = l.size + minCompaction
		}
	}
}

// fewChanges can be written anew after each entry that the log has refused.
const fewChanges = 100

// entries yields a log that leads to the present state.
func (q *Queue) entries(yield func(*entry) bool) {
	all := slices.SortedFunc(maps.Values(q.bySeq), func(a, b *change) int { return cmp.Compare(a.Seq, b.Seq) })
	for _, c := range all { // these first, since they would split the runs of the others
		if c.state == landed && q.names.find(c.Name).shown() == c {
			r := c.record
			r.Op, r.From = put, ""
			if !yield(&entry{Add: &r, Landed: &landing{Seq: c.Seq, VersionID: c.result.VersionID, Presumed: c.result.Presumed}}) {
				return
			}
		}
	}
	for _, c := range all {
		r := c.record
		r.Replaces, r.FromVersion = q.storedAs(c.key()), q.storedAs(c.From)
		if c.state != landed && !yield(&entry{Add: &r}) {
			return
		}
	}
}
