package cgroup

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/moby/sys/mountinfo"
)

func TestVolumeGetsItsLimits(t *testing.T) {
	v1 := func(controllers string) *mountinfo.Info {
		return &mountinfo.Info{FSType: "cgroup", Mountpoint: "/sys/fs/cgroup/" + controllers, VFSOptions: "rw," + controllers}
	}
	for name, c := range map[string]struct {
		mounts      []*mountinfo.Info
		given, want map[string]string // "" wants no file
	}{
		"v2": {
			mounts: []*mountinfo.Info{{FSType: "cgroup2", Mountpoint: "/sys/fs/cgroup/covered"}, {FSType: "cgroup2", Mountpoint: "/sys/fs/cgroup"}},
			given:  map[string]string{"cgroup.controllers": "cpuset cpu io memory\n", parent + "/v/memory.events": "oom 5\noom_kill 2\noom_group_kill 0\n"},
			want: map[string]string{
				parent + "/cgroup.subtree_control": "+memory", parent + "/cpu.weight": "938", parent + "/cgroup.procs": "",
				parent + "/v/memory.max": "4096", parent + "/v/cgroup.procs": "0",
			},
		},
		"v1 beside a v2 without controllers": {
			mounts: []*mountinfo.Info{v1("cpu,cpuacct"), v1("memory"), v1("cpuset"), {FSType: "cgroup2", Mountpoint: "/sys/fs/cgroup/unified"}},
			given: map[string]string{
				"unified/cgroup.controllers": "\n", "cpuset/tasks": "", "cpu,cpuacct/tasks": "",
				"memory/" + parent + "/v/memory.oom_control": "oom_kill_disable 0\noom_kill 2\n",
			},
			want: map[string]string{
				"cpu,cpuacct/" + parent + "/cpu.shares": "24576", "memory/" + parent + "/v/memory.limit_in_bytes": "4096", "cpuset/cgroup.procs": "0",
				"unified/" + parent + "/v/cgroup.procs": "0", "unified/cgroup.subtree_control": "",
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			at := func(file string) string { return filepath.Join(root, "sys/fs/cgroup", file) }
			for file, text := range c.given {
				if err := errors.Join(os.MkdirAll(filepath.Dir(at(file)), 0o700), os.WriteFile(at(file), []byte(text), 0o600)); err != nil {
					t.Fatal(err)
				}
			}
			tree, err := treeOf(root, c.mounts)
			if err = errors.Join(err, tree.Join("v", Limits{Memory: 4096, Cores: 24})); err != nil {
				t.Fatal(err)
			}
			for file, want := range c.want {
				if got, _ := os.ReadFile(at(file)); string(got) != want {
					t.Errorf("%s holds %q, not %q", file, got, want)
				}
			}
			if kills, names := tree.OOMKills("v"), tree.Names(); kills != 2 || !slices.Equal(names, []string{"v"}) {
				t.Errorf("found %d kills, and the cgroups %q", kills, names)
			}
		})
	}
}
