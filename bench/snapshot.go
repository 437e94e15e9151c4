package main

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

const (
	snapshotObjects = 10_000_000
	snapshotParts   = 10 // `ls -lR` lists only the first part.
	namesPerDir     = 1000
	largestSample   = 4 << 10
)

// snapshotTrial is a large data set, and a directory for its snapshot, its mount and its copy.
type snapshotTrial struct {
	server  *gcssim.Server
	objects int
	dir     string
	table   io.Writer
}

// printSnapshotCosts makes a snapshot of a large data set, mounts it and lists it.
func printSnapshotCosts(w io.Writer, scale float64) error {
	server, err := gcssim.Start()
	if err != nil {
		return err
	}
	defer server.Close()
	server.SetShape(gcssim.Regional)
	dir, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	t := &snapshotTrial{server: server, objects: int(snapshotObjects * scale), dir: dir, table: w}
	bucket := server.Bucket(bucketName)
	for _, i := range rand.Perm(t.objects) { // Adjacent names get distant versions, which take more bytes to encode.
		bucket.PutSynthetic(t.name(i), 1+rand.Int64N(largestSample))
	}
	bucket.Names() // This makes the server sort its names before the timing starts.
	printHeader(w, "Operation", "Result")
	err = t.create()
	if err != nil {
		return err
	}
	return t.mountAndList()
}

// name ends in a hash, which does not compress.
func (t *snapshotTrial) name(i int) string {
	return fmt.Sprintf("part%d/n%05d/%08x.jpg", i*snapshotParts/t.objects, i/namesPerDir, uint32(i)*2654435761)
}

func (t *snapshotTrial) file() string { return filepath.Join(t.dir, "snapshot") }

func (t *snapshotTrial) create() error {
	cmd := again(roleCistern, "snapshot", "create", "--anonymous-access", "--custom-endpoint="+t.server.Endpoint, "gs://"+bucketName, t.file())
	start := time.Now()
	p, err := mounttest.Launch(cmd, filepath.Join(t.dir, "create"), t.server.Host)
	if err != nil {
		return err
	}
	peakMiB := watchPeak(p)
	seconds := time.Since(start).Seconds()
	info, err := os.Stat(t.file())
	if err != nil {
		return fmt.Errorf("%w: %s", err, p.Log())
	}
	fmt.Fprintf(t.table, "| `snapshot create`, %d objects | %s s, %.0f MiB peak memory, %.1f bytes per object |\n",
		t.objects, rounded(seconds), peakMiB, float64(info.Size())/float64(t.objects))
	return nil
}

// watchPeak polls until p ends. The figure that wait(2) gives would include the memory of this process.
func watchPeak(p *mounttest.Process) (peakMiB float64) {
	for {
		select {
		case <-p.Exited():
			return peakMiB
		case <-time.After(10 * time.Millisecond):
			peakMiB = max(peakMiB, p.Usage().PeakMiB)
		}
	}
}

func (t *snapshotTrial) mountAndList() error {
	dir := filepath.Join(t.dir, "mnt")
	start := time.Now()
	m, err := mounttest.Start(again(roleCistern, "--foreground", "--anonymous-access", "--custom-endpoint="+t.server.Endpoint, "--snapshot="+t.file(), dir), dir, t.server.Host)
	if err != nil {
		return err
	}
	defer m.Kill()
	_, err = os.ReadFile(m.Path(t.name(t.objects / 2)))
	if err != nil {
		return err
	}
	fmt.Fprintf(t.table, "| Mounting the snapshot and reading one file | %s s, %.0f MiB peak memory |\n", rounded(time.Since(start).Seconds()), m.Usage().PeakMiB)

	local := filepath.Join(t.dir, "copy")
	err = t.copyNames(local)
	if err != nil {
		return err
	}
	// Both first passes then have to make the kernel's inodes. The disk's blocks stay in memory.
	err = os.WriteFile("/proc/sys/vm/drop_caches", []byte("2"), 0)
	if err != nil {
		return err
	}
	for _, pass := range []string{"first time", "again"} {
		onDisk, diskErr := timeLongListing(filepath.Join(local, "part0"))
		mounted, mountErr := timeLongListing(m.Path("part0"))
		err = errors.Join(diskErr, mountErr)
		if err != nil {
			return err
		}
		fmt.Fprintf(t.table, "| `ls -lR` of %d files, %s | %.1f s, against %.1f s on the local disk; %.0f MiB peak memory |\n",
			t.objects/snapshotParts, pass, mounted, onDisk, m.Usage().PeakMiB)
	}
	return nil
}

// copyNames makes the first part's files on the disk, empty.
func (t *snapshotTrial) copyNames(dir string) error {
	for i := range t.objects / snapshotParts {
		file, err := create(dir, &gcssim.Object{Name: t.name(i)})
		if err != nil {
			return err
		}
		_ = file.Close()
	}
	syscall.Sync()
	return nil
}

func timeLongListing(dir string) (seconds float64, err error) {
	start := time.Now()
	err = exec.Command("ls", "-lR", dir).Run()
	return time.Since(start).Seconds(), err
}
