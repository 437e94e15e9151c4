package metrics

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Method is a kind of request to a bucket.
type Method int

// The values of the gcs_method label. All but the last five are gcsfuse's.
const (
	StatObject Method = iota
	ListObjects
	NewReader
	CreateObject
	CreateObjectChunkWriter // the start of a resumable upload
	FlushPendingWrites      // a piece of one
	FinalizeUpload          // its last piece
	CreateAppendableObjectWriter
	ComposeObjects
	UpdateObject
	MoveObject
	DeleteObject
	GetFolder
	CreateFolder
	DeleteFolder
	RenameFolder
	GetStorageLayout
	CancelUpload
	GetBucket
	UploadPart     // on S3, which bills each
	CompleteUpload // likewise
)

var methodLabels = [...]string{
	StatObject:                   "StatObject",
	ListObjects:                  "ListObjects",
	NewReader:                    "NewReader",
	CreateObject:                 "CreateObject",
	CreateObjectChunkWriter:      "CreateObjectChunkWriter",
	FlushPendingWrites:           "FlushPendingWrites",
	FinalizeUpload:               "FinalizeUpload",
	CreateAppendableObjectWriter: "CreateAppendableObjectWriter",
	ComposeObjects:               "ComposeObjects",
	UpdateObject:                 "UpdateObject",
	MoveObject:                   "MoveObject",
	DeleteObject:                 "DeleteObject",
	GetFolder:                    "GetFolder",
	CreateFolder:                 "CreateFolder",
	DeleteFolder:                 "DeleteFolder",
	RenameFolder:                 "RenameFolder",
	GetStorageLayout:             "GetStorageLayout",
	CancelUpload:                 "CancelUpload",
	GetBucket:                    "GetBucket",
	UploadPart:                   "UploadPart",
	CompleteUpload:               "CompleteUpload",
}

func (m Method) String() string { return methodLabels[m] }

// Class is how a request is billed.
type Class int

// The classes.
const (
	ClassA Class = iota
	ClassB
	Free
)

// class counts a resumable upload once, at its start.
func (m Method) class() Class {
	switch m {
	case StatObject, NewReader, GetFolder, GetStorageLayout, GetBucket:
		return ClassB
	case FlushPendingWrites, FinalizeUpload, CancelUpload, DeleteObject, DeleteFolder:
		return Free
	default:
		return ClassA
	}
}

type gcsMetrics struct {
	billed                    [Free + 1]atomic.Int64
	requests                  [len(methodLabels)]prometheus.Counter
	latencies                 [len(methodLabels)]prometheus.Observer
	downloads, downloadBytes  either[prometheus.Counter] // by whether the read is sequential
	retries                   either[prometheus.Counter] // by whether the attempt stalled
	opened, closed, readBytes prometheus.Counter
}

func (s *Set) registerGCS() {
	g := &s.gcs
	requests := s.counters("gcs_request_count", "Requests to Cloud Storage, counting each attempt.", "gcs_method")
	latencies := s.histograms("gcs_request_latencies", "Time for a request to Cloud Storage, in milliseconds.", milliseconds, "gcs_method")
	for method, label := range methodLabels {
		g.requests[method], g.latencies[method] = requests.WithLabelValues(label), latencies.WithLabelValues(label)
	}
	g.downloads = byReadType(s.counters("gcs_read_count", "Downloads from Cloud Storage.", "read_type"))
	g.downloadBytes = byReadType(s.counters("gcs_download_bytes_count", "Bytes in downloads from Cloud Storage.", "read_type"))
	g.readBytes = s.counters("gcs_read_bytes_count", "Bytes received from Cloud Storage objects.").WithLabelValues()
	readers := s.counters("gcs_reader_count", "Download streams opened and closed.", "io_method")
	g.opened, g.closed = readers.WithLabelValues("opened"), readers.WithLabelValues("closed")
	retries := s.counters("gcs_retry_count", "Requests to Cloud Storage that were repeated.", "retry_error_category")
	g.retries.yes, g.retries.no = retries.WithLabelValues("STALLED_READ_REQUEST"), retries.WithLabelValues("OTHER_ERRORS")
}

// Request records an attempt that began at start.
func (s *Set) Request(m Method, start time.Time) {
	s.gcs.billed[m.class()].Add(1)
	s.gcs.requests[m].Inc()
	s.gcs.latencies[m].Observe(float64(time.Since(start).Milliseconds()))
}

// Requests returns the number of attempts of every method so far.
func (s *Set) Requests() int64 { return s.Billed(ClassA) + s.Billed(ClassB) + s.Billed(Free) }

// Billed returns the number of those that are of one class.
func (s *Set) Billed(c Class) int64 { return s.gcs.billed[c].Load() }

// Downloaded records one download of that many bytes.
func (s *Set) Downloaded(sequential bool, bytes int64) {
	s.gcs.downloads.when(sequential).Inc()
	s.gcs.downloadBytes.when(sequential).Add(float64(max(bytes, 0)))
}

// Retry records that a request is being repeated.
func (s *Set) Retry(stalled bool) { s.gcs.retries.when(stalled).Inc() }

// ReaderOpened records the start of a download stream.
func (s *Set) ReaderOpened() { s.gcs.opened.Inc() }

// ReaderClosed records the end of a download stream.
func (s *Set) ReaderClosed() { s.gcs.closed.Inc() }

// BytesRead records bytes received on a download stream.
func (s *Set) BytesRead(n int) { s.gcs.readBytes.Add(float64(n)) }
