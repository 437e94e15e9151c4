package csi

import (
	"bytes"
	"context"
	"io"
	"os"
	"sync"
	"time"

	"github.com/googleapis/gax-go/v2"
)

const relayInterval = time.Second

// logRelay copies the logs of mounts to the plugin's, where Kubernetes looks. A mount cannot write
// there itself, since it outlives the container. A new plugin repeats what is still in the files.
type logRelay struct {
	out io.Writer

	mu        sync.Mutex // held across the copying
	positions map[string]position
}

type position struct {
	file   os.FileInfo
	offset int64
}

func newLogRelay(out io.Writer) *logRelay {
	return &logRelay{out: out, positions: map[string]position{}}
}

func (d *driver) relayLogs(ctx context.Context) {
	for ctx.Err() == nil {
		for v := range d.volumes {
			d.relay.follow(v)
		}
		_ = gax.Sleep(ctx, relayInterval)
	}
}

func (l *logRelay) follow(v volume) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.copyNewLines(v.logFile())
	l.copyNewLines(v.errorFile())
}

// drain is for a volume whose processes have ended. It removes their logs.
func (l *logRelay) drain(v volume) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, path := range []string{v.logFile(), v.errorFile()} {
		l.copyNewLines(path)
		_ = os.Remove(path)
		delete(l.positions, path)
	}
}

// copyNewLines misses the end of a log that has been rotated since its last call.
func (l *logRelay) copyNewLines(path string) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return
	}
	at := l.positions[path]
	if at.file == nil || !os.SameFile(at.file, info) || info.Size() < at.offset {
		at = position{file: info}
	}
	text, _ := io.ReadAll(io.NewSectionReader(file, at.offset, info.Size()-at.offset))
	text = text[:bytes.LastIndexByte(text, '\n')+1]
	if len(text) > 0 {
		_, _ = l.out.Write(text)
	}
	at.offset += int64(len(text))
	l.positions[path] = at
}
