package main

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// wasteCase is a workload that no prefetch rule was designed for. Its script runs in the data set's directory.
type wasteCase struct {
	name   string
	files  int
	size   int64
	script string
}

// The shuffled order is the same in each run.
const (
	sorted   = "find . -type f | sort"
	shuffled = sorted + " | awk 'BEGIN { srand(1) } { print rand(), $0 }' | sort | cut -d' ' -f2"
	catBy8   = " | xargs -P8 -n10 cat"
)

var wasteCases = []wasteCase{
	{"Small files: a tenth of them, in random order", 800, 32 << 10, shuffled + " | sed -n 1,80p" + catBy8},
	{"Small files: four fifths of them, in random order", 800, 32 << 10, shuffled + " | sed -n 1,640p" + catBy8},
	{"Small files: all, in random order", 800, 32 << 10, shuffled + catBy8},
	{"Small files: every 8th, in order", 800, 32 << 10, sorted + " | awk 'NR % 8 == 0' | xargs cat"},
	{"Small files: the first 50, in order", 800, 32 << 10, sorted + " | sed -n 1,50p | xargs cat"},
	{"Small files: `ls -lR` and `du`", 800, 32 << 10, "ls -lR; du"},
	{"8 shards: `head -c 100` of each", 8, 64 << 20, sorted + " | xargs head -c 100"},
	{"8 shards: `tail -c 64K` of each", 8, 64 << 20, sorted + " | xargs -n1 tail -c 65536"},
	{"8 shards: all of one", 8, 64 << 20, sorted + " | sed -n 1p | xargs cat"},
	{"32 shards: all of every 8th", 32, 32 << 20, sorted + " | awk 'NR % 8 == 1' | xargs cat"},
}

// printWaste prints each workload's traffic with and without prefetching.
func printWaste(w io.Writer) error {
	fmt.Fprintln(w, "| Workload | MiB, prefetch off | MiB, default | Requests, prefetch off | Requests, default |")
	fmt.Fprintln(w, "|---|---|---|---|---|")
	for _, c := range wasteCases {
		off, err := c.traffic("--file-cache-prefetch=off", "--enable-metadata-prefetch=false")
		if err != nil {
			return err
		}
		on, err := c.traffic()
		if err != nil {
			return err
		}
		fmt.Fprintf(w, "| %s | %.1f | %.1f | %d | %d |\n", c.name, float64(off.Downloaded)/(1<<20), float64(on.Downloaded)/(1<<20), off.Requests(), on.Requests())
	}
	return nil
}

func (c wasteCase) traffic(flags ...string) (gcssim.Stats, error) {
	server, err := gcssim.Start()
	if err != nil {
		return gcssim.Stats{}, err
	}
	defer server.Close()
	server.SetShape(gcssim.Regional)
	s := scenario{files: c.files, size: c.size, cisternFlags: flags}
	s.fill(server.Bucket(bucketName))
	scratch, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return gcssim.Stats{}, err
	}
	defer os.RemoveAll(scratch)
	dir := filepath.Join(scratch, "mnt")
	m, err := mounttest.Start(contender{program: cistern}.command(s, server, dir, filepath.Join(scratch, "cache")), dir, server.Host)
	if err != nil {
		return gcssim.Stats{}, err
	}
	defer m.Kill()
	server.Take()
	out, err := exec.Command("sh", "-ec", `cd "$1"; { `+c.script+`; } >/dev/null`, "sh", m.Path(top)).CombinedOutput()
	if err != nil {
		return gcssim.Stats{}, fmt.Errorf("%s: %w: %s", c.name, err, bytes.TrimSpace(out))
	}
	return server.Settle(), nil
}
