package csi

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/fs/writeback"
)

// namespaceFile lies beside the rescued files, since it must outlast the record and a reboot.
func (v volume) namespaceFile() string { return filepath.Join(v.tempDir, "namespace") }

// makeTempDir requires the volume's lock.
func (v volume) makeTempDir(namespace string) error {
	err := os.MkdirAll(v.tempDir, 0o700)
	if err != nil {
		return err
	}
	return os.WriteFile(v.namespaceFile(), []byte(namespace), 0o600)
}

// tempDirNames lists those of all volumes, past and present.
func (d *driver) tempDirNames() (names []string) {
	entries, _ := os.ReadDir(d.opts.tempDir)
	for _, e := range entries {
		if e.IsDir() && volumeID.MatchString(e.Name()) {
			names = append(names, e.Name())
		}
	}
	return names
}

// admitWriter bounds rescued files by refusing the volumes that could add to them. None is ever deleted.
func (d *driver) admitWriter(namespace string) error {
	var bytes int64
	var example string
	for _, name := range d.tempDirNames() {
		v := d.volumeNamed(name)
		theirs, err := os.ReadFile(v.namespaceFile())
		if err != nil || string(theirs) != namespace || v.isRunning() {
			continue
		}
		used := rescue.Dir(v.tempDir).Usage()
		queues, _ := writeback.ListLeft(v.tempDir)
		for _, q := range queues {
			used += max(q.Bytes, 1)
		}
		if used > 0 {
			bytes, example = bytes+used, v.tempDir
		}
	}
	if d.shares.rescued == unlimited || bytes < d.shares.rescued*mib {
		return nil
	}
	return status.Errorf(codes.ResourceExhausted,
		"ended volumes of the namespace %s have left %s of rescued files on this node, and its share is %s; make the volume read-only, or have the operator upload or drop them, starting with: cistern rescue list --temp-dir=%s",
		namespace, humanize.IBytes(uint64(bytes)), humanize.IBytes(uint64(d.shares.rescued*mib)), example)
}

// clearTempDir keeps and returns what the mount could not store, and what a killed process has left unsent.
// It follows the end of the volume's processes.
func (v volume) clearTempDir() ([]rescue.File, error) {
	dir := rescue.Dir(v.tempDir)
	_, unrescued := dir.Recover(0)
	files, err := writeback.ListRescued(dir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err == nil && unrescued == nil && len(files) == 0:
		_ = os.RemoveAll(v.tempDir)
	}
	return files, errors.Join(unrescued, err)
}

// logLeftovers logs what clearTempDir has returned.
func (d *driver) logLeftovers(v volume, target string, files []rescue.File, err error) {
	if err != nil {
		d.log.Error("the volume may have left files that were not stored", "target", target, "temp-dir", v.tempDir, "error", err)
	}
	for _, f := range files {
		what := "a file was not stored in the bucket, and is"
		if f.Changes > 0 {
			what = english.Plural(f.Changes, "change was not stored in the bucket, and is", "changes were not stored in the bucket, and are")
		}
		d.log.Error(what+" kept on the node for cistern rescue",
			"target", target, "bucket", f.Bucket, "object", f.Object, "reason", f.Reason, "temp-dir", v.tempDir)
	}
}

// sweep clears what volumes without a record have left: after a reboot, or once their rescued files are gone.
func (d *driver) sweep(ctx context.Context, firstRound bool) {
	ctx, cancel := context.WithCancel(ctx)
	cancel() // a volume that is locked is not waited for
	for _, name := range slices.Concat(d.tempDirNames(), d.cgroups.Names()) {
		v := d.volumeNamed(name)
		unlock, err := d.lock(ctx, v)
		if err != nil {
			continue
		}
		if r, err := v.readRecord(); r == nil && err == nil && !v.isRunning() {
			_ = d.cgroups.Remove(name)
			files, err := v.clearTempDir()
			if firstRound { // later rounds would repeat the same lines
				d.logLeftovers(v, "", files, err)
			}
		}
		unlock()
	}
}

func (d *driver) rescuedFiles() (count int) {
	for _, name := range d.tempDirNames() {
		files, _ := os.ReadDir(rescue.Dir(d.volumeNamed(name).tempDir).Path(""))
		queues, _ := writeback.ListLeft(d.volumeNamed(name).tempDir)
		count += len(files) + len(queues)
	}
	return count
}
