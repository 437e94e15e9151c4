package mounttest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Disk is a small ext4 file system on a loop device, which can freeze, fail and recover. It needs root.
type Disk struct{ dir, device string }

// NewDisk makes dir, and mounts a disk there.
func NewDisk(dir string, mib int) (*Disk, error) {
	const script = `mkdir "$1" && truncate -s "$2"M "$1.img" && mkfs.ext4 -qF -b 4096 -O ^has_journal "$1.img" &&
		mount -o loop,errors=continue "$1.img" "$1" && findmnt -no SOURCE --mountpoint "$1"`
	out, err := exec.Command("sh", "-c", script, "sh", dir, strconv.Itoa(mib)).CombinedOutput()
	device := strings.TrimSpace(string(out))
	if err != nil || !strings.HasPrefix(device, "/dev/loop") {
		return nil, errors.Join(fmt.Errorf("cannot make a loop disk: %s", out), err)
	}
	return &Disk{dir, device}, nil
}

// Close frees the device once nobody uses it. It may be called again.
func (d *Disk) Close() error {
	err := unix.Unmount(d.dir, unix.MNT_DETACH)
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// Freeze makes every change to the disk wait until thaw is called, or this process ends.
func (d *Disk) Freeze() (thaw func() error, err error) {
	// The first command keeps any other file system from being frozen by mistake.
	const script = `[ "$(findmnt -no SOURCE -T .)" = "$1" ] && fsfreeze -f . && { echo; cat; fsfreeze -u .; }`
	holder := exec.Command("sh", "-c", script, "sh", d.device)
	holder.Dir, holder.SysProcAttr = d.dir, &syscall.SysProcAttr{Setsid: true}
	hold, _ := holder.StdinPipe() // these fail only once the command has started
	frozen, _ := holder.StdoutPipe()
	err = holder.Start()
	if err != nil {
		return nil, err
	}
	_, err = frozen.Read(make([]byte, 1))
	if err != nil {
		return nil, fmt.Errorf("cannot freeze %s: %w", d.device, holder.Wait())
	}
	return func() error { return errors.Join(hold.Close(), holder.Wait()) }, nil
}

// bitmapBytes is the start of the device, which holds ext4's maps of free blocks. Closing a file reads them even on
// a frozen disk, and once that has failed ext4 frees no more blocks.
const bitmapBytes = 1 << 20

// Fail makes the reads of files fail until mend is called. Changes wait meanwhile, as they do on a device that
// retries. A file system does not survive writes that fail: with a journal it turns read-only, and without one it leaks blocks.
func (d *Disk) Fail() (mend func() error, err error) {
	thaw, err := d.Freeze()
	if err != nil {
		return nil, err
	}
	err = d.limitSize(bitmapBytes)
	if err != nil {
		return nil, errors.Join(err, thaw())
	}
	_ = filepath.WalkDir(d.dir, func(path string, e fs.DirEntry, err error) error {
		if err == nil && e.Type().IsRegular() {
			DropPages(path)
		}
		return nil
	})
	return func() error { return errors.Join(d.limitSize(0), thaw()) }, nil
}

func (d *Disk) limitSize(bytes uint64) error {
	device, err := os.Open(d.device)
	if err != nil {
		return err
	}
	defer device.Close()
	info, err := unix.IoctlLoopGetStatus64(int(device.Fd()))
	if err != nil {
		return err
	}
	info.Sizelimit = bytes
	return unix.IoctlLoopSetStatus64(int(device.Fd()), info)
}
