package metrics_test

import (
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

func get(s *metrics.Set, path string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	s.Handler().ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, http.NoBody))
	return w
}

func TestNamesAreGcsfuses(t *testing.T) {
	want := []string{
		"file_cache_read_bytes_count", "file_cache_read_count", "file_cache_read_latencies",
		"fs_ops_count", "fs_ops_error_count", "fs_ops_latency",
		"gcs_download_bytes_count", "gcs_read_bytes_count", "gcs_read_count", "gcs_reader_count",
		"gcs_request_count", "gcs_request_latencies", "gcs_retry_count",
	}
	s := metrics.New()
	s.Op("LookUpInode").Done(time.Now(), syscall.ENOENT)
	var got []string
	for _, match := range regexp.MustCompile(`(?m)^# TYPE ((?:fs|gcs|file)_\w+)`).FindAllStringSubmatch(get(s, "/metrics").Body.String(), -1) {
		got = append(got, match[1])
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestLabelsAndUnits(t *testing.T) {
	s := metrics.New()
	synctest.Test(t, func(*testing.T) {
		start, op := time.Now(), s.Op("LookUpInode")
		time.Sleep(150 * time.Millisecond)
		for _, errno := range []syscall.Errno{0, syscall.ENOENT, syscall.ESTALE, syscall.EROFS} {
			op.Done(start, errno)
		}
		s.FileCacheRead(true, false, 10, start)
		s.FileCacheRead(false, true, 20, start)
		s.Request(metrics.StatObject, start)
	})
	s.Downloaded(true, 30)
	s.Retry(true)
	s.Gauge("cistern_cache_bytes", "Size.", func() float64 { return 7 })
	s.Counter("cistern_evictions", "Evictions.", func() float64 { return 8 })

	lines := strings.Split(get(s, "/metrics").Body.String(), "\n")
	for _, want := range []string{
		`fs_ops_count{fs_op="LookUpInode"} 4`,
		`fs_ops_latency_bucket{fs_op="LookUpInode",le="100000"} 0`,
		`fs_ops_latency_bucket{fs_op="LookUpInode",le="200000"} 4`,
		`fs_ops_error_count{fs_error_category="NO_FILE_OR_DIR",fs_op="LookUpInode"} 1`,
		`fs_ops_error_count{fs_error_category="MISC_ERROR",fs_op="LookUpInode"} 1`,
		`fs_ops_error_count{fs_error_category="PERM_ERROR",fs_op="LookUpInode"} 1`,
		`file_cache_read_count{cache_hit="true",read_type="Random"} 1`,
		`file_cache_read_count{cache_hit="false",read_type="Sequential"} 1`,
		`file_cache_read_bytes_count{read_type="Sequential"} 20`,
		`file_cache_read_latencies_sum{cache_hit="true"} 150000`,
		`gcs_request_count{gcs_method="StatObject"} 1`,
		`gcs_request_latencies_sum{gcs_method="StatObject"} 150`,
		`gcs_read_count{read_type="Sequential"} 1`,
		`gcs_download_bytes_count{read_type="Sequential"} 30`,
		`gcs_retry_count{retry_error_category="STALLED_READ_REQUEST"} 1`,
		`gcs_retry_count{retry_error_category="OTHER_ERRORS"} 0`,
		`cistern_cache_bytes 7`,
		`# TYPE cistern_evictions counter`,
	} {
		if !slices.Contains(lines, want) {
			t.Errorf("missing %s", want)
		}
	}
}

func TestRecordingDoesNotAllocate(t *testing.T) {
	s, start := metrics.New(), time.Now()
	op := s.Op("ReadFile")
	n := testing.AllocsPerRun(100, func() {
		op.Done(start, 0)
		op.Done(start, syscall.ESTALE)
		s.FileCacheRead(true, true, 1, start)
		s.Downloaded(true, 1)
		s.Request(metrics.NewReader, start)
		s.BytesRead(1)
		s.Retry(false)
	})
	if n != 0 {
		t.Errorf("got %v allocations", n)
	}
}
