package fusefs

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"os"
	"strconv"
	"time"

	"github.com/google/renameio/v2"
	"github.com/hanwen/go-fuse/v2/fuse"
)

const (
	defaultReadAhead = 1 << 20
	// kernelReadAhead is the kernel's own window, which INIT can only lower.
	kernelReadAhead = 128 << 10
)

// kernelParams is the file from which GKE's driver sets what an unprivileged server cannot.
type kernelParams struct {
	RequestID  string        `json:"request_id"`
	Timestamp  time.Time     `json:"timestamp"`
	Parameters []kernelParam `json:"parameters"`
}

type kernelParam struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

func (s *Server) tuneKernel(asked *fuse.MountOptions) {
	opts := &s.fs.opts
	kib := strconv.FormatInt(cmp.Or(opts.MaxReadAhead, defaultReadAhead)>>10, 10)
	err := os.WriteFile("/sys/class/bdi/"+s.Device+"/read_ahead_kb", []byte(kib), 0)
	if opts.KernelParamsFile == "" {
		if err != nil && opts.MaxReadAhead > kernelReadAhead {
			opts.Log.Warn("--max-read-ahead-kb needs root and a writable /sys; the kernel's default stays", "error", err)
		}
		return
	}
	text, _ := json.Marshal(kernelParams{RequestID: rand.Text(), Timestamp: time.Now(), Parameters: []kernelParam{
		{"max-read-ahead-kb", kib},
		{"fuse-max-background-requests", strconv.Itoa(asked.MaxBackground)},
		{"fuse-congestion-window-threshold", strconv.Itoa(asked.CongestionThreshold)},
	}})
	err = renameio.WriteFile(opts.KernelParamsFile, text, 0o644)
	if err != nil {
		opts.Log.Warn("--kernel-params-file cannot be written", "error", err)
	}
}
