// Package cgroup gives each volume's processes a cgroup on the node, under v1 or v2.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// parent holds no process itself, since v2 gives no controllers to the children of a cgroup that has processes.
const parent = "cistern-volumes"

// Limits are those of one volume.
type Limits struct {
	Memory int64 // bytes; -1 is no limit
	// Cores is the CPU request that all volumes together count as when they compete with pods.
	Cores int
}

type hierarchy struct {
	dir         string
	unified     bool
	controllers []string
}

func (h hierarchy) has(controller string) bool { return slices.Contains(h.controllers, controller) }

// Tree is the one hierarchy of cgroup v2, or the many of v1.
type Tree []hierarchy

// OfNode returns the hierarchies of the first process, as seen from any mount namespace.
func OfNode() (Tree, error) {
	table, err := os.Open("/proc/1/mountinfo")
	if err != nil {
		return nil, err
	}
	defer table.Close()
	mounts, err := mountinfo.GetMountsFromReader(table, mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, err
	}
	return treeOf("/proc/1/root", mounts)
}

func treeOf(root string, mounts []*mountinfo.Info) (t Tree, err error) {
	for _, m := range mounts {
		if !strings.HasPrefix(m.Mountpoint, "/sys/fs/cgroup") {
			continue
		}
		h := hierarchy{dir: filepath.Join(root, m.Mountpoint), unified: m.FSType == "cgroup2", controllers: strings.Split(m.VFSOptions, ",")}
		if _, err := os.Stat(h.dir); errors.Is(err, fs.ErrNotExist) { // the table also lists mounts that a later one covers
			continue
		}
		if h.unified {
			text, err := os.ReadFile(filepath.Join(h.dir, "cgroup.controllers"))
			if err != nil {
				return nil, err
			}
			h.controllers = strings.Fields(string(text))
		}
		t = append(t, h)
	}
	return t, nil
}

// Join makes the cgroup called name, and moves the calling process there.
func (t Tree) Join(name string, limits Limits) error {
	for _, h := range t {
		err := h.join(name, limits)
		if err != nil {
			return fmt.Errorf("joining the volume's cgroup: %w", err)
		}
	}
	return nil
}

// setting is a value for a control file, whose path starts at the hierarchy's root.
type setting struct{ file, value string }

func (h hierarchy) join(name string, limits Limits) error {
	own := filepath.Join(parent, name)
	if !h.unified && h.has("cpuset") { // in v1, a new cpuset has no cores
		own = ""
	}
	err := os.MkdirAll(filepath.Join(h.dir, own), 0o755)
	for _, s := range append(h.settings(own, limits), setting{filepath.Join(own, "cgroup.procs"), "0"}) {
		if err == nil {
			err = os.WriteFile(filepath.Join(h.dir, s.file), []byte(s.value), 0o644)
		}
	}
	return err
}

func (h hierarchy) settings(own string, limits Limits) (all []setting) {
	if own == "" {
		return nil
	}
	for _, controller := range []string{"cpu", "memory"} {
		if h.unified && h.has(controller) {
			all = append(all, setting{"cgroup.subtree_control", "+" + controller}, setting{parent + "/cgroup.subtree_control", "+" + controller})
		}
	}
	// These are kubelet's conversions, and the lower bounds are the kernel's defaults.
	shares := min(max(limits.Cores, 1)*1024, 262144)
	switch {
	case h.has("cpu") && h.unified:
		all = append(all, setting{parent + "/cpu.weight", strconv.Itoa(max(1+(shares-2)*9999/262142, 100))})
	case h.has("cpu"):
		all = append(all, setting{parent + "/cpu.shares", strconv.Itoa(shares)})
	}
	switch bytes := strconv.FormatInt(limits.Memory, 10); {
	case !h.has("memory") || limits.Memory < 0:
	case h.unified:
		all = append(all, setting{own + "/memory.max", bytes})
	default:
		all = append(all, setting{own + "/memory.limit_in_bytes", bytes})
	}
	return all
}

// OOMKills returns how many of a cgroup's processes the kernel has killed for lack of memory.
func (t Tree) OOMKills(name string) (kills int) {
	for _, h := range t {
		file := "memory.oom_control"
		if h.unified {
			file = "memory.events"
		}
		text, _ := os.ReadFile(filepath.Join(h.dir, parent, name, file))
		for line := range strings.Lines(string(text)) {
			_, _ = fmt.Sscanf(line, "oom_kill %d", &kills)
		}
	}
	return kills
}

// Names lists the cgroups of volumes.
func (t Tree) Names() (names []string) {
	for _, h := range t {
		entries, _ := os.ReadDir(filepath.Join(h.dir, parent))
		for _, e := range entries {
			if e.IsDir() {
				names = append(names, e.Name())
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Remove fails while the cgroup has a process.
func (t Tree) Remove(name string) (failure error) {
	for _, h := range t {
		err := os.Remove(filepath.Join(h.dir, parent, name))
		if !errors.Is(err, fs.ErrNotExist) {
			failure = errors.Join(failure, err)
		}
	}
	return failure
}
