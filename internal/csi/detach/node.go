package detach

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// cgroup holds the processes of every volume. The runtime kills whatever stays in the container's.
const cgroup = "cistern"

func leaveContainer() error {
	own, _ := os.Readlink("/proc/self/ns/mnt")
	first, err := os.Readlink("/proc/1/ns/mnt")
	if err != nil || own == first {
		return errors.Join(errors.New("the node's first process cannot be seen"), err)
	}
	err = unix.Unshare(unix.CLONE_FS) // a thread that shares its root with others cannot change it
	for _, namespace := range []string{"cgroup", "ipc", "mnt"} {
		if err == nil {
			err = join(namespace)
		}
	}
	if err != nil {
		return err
	}
	// The driver's own score would have the kernel kill pods before a mount that has grown too large.
	err = os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0)
	if err != nil && !errors.Is(err, fs.ErrPermission) {
		return err
	}
	return joinCgroups()
}

func join(namespace string) error {
	file, err := os.Open("/proc/1/ns/" + namespace)
	if err != nil {
		return err
	}
	defer file.Close()
	err = unix.Setns(int(file.Fd()), 0)
	if err != nil {
		return fmt.Errorf("joining the node's %s namespace: %w", namespace, err)
	}
	return nil
}

// joinCgroups covers the one hierarchy of cgroup v2 and the many of v1.
func joinCgroups() error {
	table, err := os.Open("/proc/thread-self/mountinfo")
	if err != nil {
		return err
	}
	defer table.Close()
	hierarchies, err := mountinfo.GetMountsFromReader(table, mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	for _, h := range hierarchies {
		if err == nil && strings.HasPrefix(h.Mountpoint, "/sys/fs/cgroup") {
			err = joinCgroup(h)
		}
	}
	return err
}

func joinCgroup(hierarchy *mountinfo.Info) error {
	dir := filepath.Join(hierarchy.Mountpoint, cgroup)
	if slices.Contains(strings.Split(hierarchy.VFSOptions, ","), "cpuset") { // in v1, a new cpuset has no cores
		dir = hierarchy.Mountpoint
	}
	err := os.MkdirAll(dir, 0o755)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}
