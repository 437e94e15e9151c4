package detach

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/csi/cgroup"
)

// Place is where on the node a program runs. The runtime kills whatever stays in the container's cgroup.
type Place struct {
	Cgroup string
	Limits cgroup.Limits
}

func (p *Place) enter() error {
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
	tree, err := cgroup.OfNode()
	if err != nil {
		return err
	}
	return tree.Join(p.Cgroup, p.Limits)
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
