package csi

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/csi/detach"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

// volume is where the files of one target lie. They need not exist.
type volume struct {
	dir     string // in memory, and so gone with the mount at a reboot
	tempDir string
}

// record is what a later run of the plugin, perhaps a later release, needs to know of a volume.
type record struct {
	Target string `json:"target"`
	// Request tells a repeated publish from a different one.
	Request   string   `json:"request"`
	Namespace string   `json:"namespace"`
	Pod       string   `json:"pod"`
	Name      string   `json:"name"`
	Bucket    string   `json:"bucket"`
	Anonymous bool     `json:"anonymous"`
	NoMetrics bool     `json:"no_metrics"`
	Warm      []string `json:"warm"`
	Pin       []string `json:"pin"`
	// Program is the digest of the one that serves it.
	Program string `json:"program"`
	State   state  `json:"state"`
	// OOMKills counts those that have been logged.
	OOMKills int `json:"oom_kills"`
}

type state string

const (
	starting  state = "starting"
	published state = "published"
	stopping  state = "stopping" // its processes have been signalled
)

func (r *record) String() string { return r.Namespace + "/" + r.Pod + "/" + r.Name }

func (d *driver) volumesDir() string { return filepath.Join(d.opts.runDir, "volumes") }

// volumeID matches the names that volumeAt gives.
var volumeID = regexp.MustCompile(`^[0-9a-f]{32}$`)

func (d *driver) volumeAt(target string) volume {
	sum := sha256.Sum256([]byte(target))
	return d.volumeNamed(hex.EncodeToString(sum[:16]))
}

func (d *driver) volumeNamed(id string) volume {
	return volume{dir: filepath.Join(d.volumesDir(), id), tempDir: filepath.Join(d.opts.tempDir, id)}
}

// volumes yields those whose record can be read.
func (d *driver) volumes(yield func(volume, *record) bool) {
	entries, _ := os.ReadDir(d.volumesDir())
	for _, e := range entries {
		v := d.volumeNamed(e.Name())
		if r, _ := v.readRecord(); r != nil && !yield(v, r) {
			return
		}
	}
}

func (v volume) id() string         { return filepath.Base(v.dir) }
func (v volume) recordFile() string { return filepath.Join(v.dir, "volume.json") }
func (v volume) lockFile() string   { return filepath.Join(v.dir, "lock") }
func (v volume) logFile() string    { return filepath.Join(v.dir, "mount.log") }
func (v volume) errorFile() string  { return filepath.Join(v.dir, "stderr") }

// readRecord returns nil and no error for a volume that has no record.
func (v volume) readRecord() (*record, error) {
	text, err := os.ReadFile(v.recordFile())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	r := new(record)
	if err == nil {
		err = json.Unmarshal(text, r)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the record in %s: %w", v.dir, err)
	}
	return r, nil
}

func (v volume) writeRecord(r *record) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return renameio.WriteFile(v.recordFile(), text, 0o600)
}

// openRunLock returns the file for the volume's processes to hold. The kernel unlocks it when the last of them ends.
func (v volume) openRunLock() (*os.File, error) {
	file, err := os.OpenFile(v.lockFile(), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	err = unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("locking %s: %w", file.Name(), err), file.Close())
	}
	return file, nil
}

// isRunning reports true when it cannot tell, since a volume that is not running gets unmounted.
func (v volume) isRunning() bool {
	file, err := os.Open(v.lockFile())
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	defer file.Close()
	probe := unix.Flock_t{Type: unix.F_RDLCK}
	err = unix.FcntlFlock(file.Fd(), unix.F_OFD_GETLK, &probe)
	return err != nil || probe.Type != unix.F_UNLCK
}

// signal reaches the processes that hold the lock, and so no other process that has reused an ID.
func (v volume) signal(signal unix.Signal) {
	links, _ := filepath.Glob("/proc/[0-9]*/fd/" + strconv.Itoa(detach.HeldFD))
	for _, link := range links {
		target, _ := os.Readlink(link) // a stat could wait for any file system
		var pid int
		_, _ = fmt.Sscanf(link, "/proc/%d/", &pid)
		if filepath.Base(target) == "lock" && filepath.Base(filepath.Dir(target)) == v.id() && pid != os.Getpid() {
			_ = unix.Kill(pid, signal)
		}
	}
}

// mountAt reads the mount table, since a stat would hang on a mount that does not answer.
func mountAt(target string) (entry mounttable.Entry, mounted bool) {
	table, _ := mounttable.Read()
	entry, mounted = table[target]
	return entry, mounted
}

// client returns nil unless a server is listening.
func (r *record) client() *control.Client {
	entry, _ := mountAt(r.Target)
	if !entry.IsFUSE() || !control.Listens(entry) {
		return nil
	}
	return control.NewClient(entry)
}
