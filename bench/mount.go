package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// maxPagesLimit bounds the size of a FUSE request on the whole machine. gcsfuse's kernel reader raises it and leaves it raised.
const maxPagesLimit = "/proc/sys/fs/fuse/max_pages_limit"

// mounted is a contender that serves a mount, with all of its processes.
type mounted struct {
	*mounttest.Process
	pid          int
	restoreLimit func()
}

// cacheOf returns the cache directory of the mount at dir.
func cacheOf(dir string) string { return dir + ".cache" }

// mount starts c, and returns when it serves the scenario at dir.
func (c contender) mount(s scenario, from *service, o options, dir string) (m *mounted, err error) {
	args := c.arguments(s, from.endpoint(), dir, cacheOf(dir))
	cmd := again(roleCistern, args...)
	if c.isPeer() {
		cmd = exec.Command(o.path(c.program), args...)
	}
	cmd.Env, err = from.environment(filepath.Dir(dir))
	if err != nil {
		return nil, err
	}
	restore := keepSetting(maxPagesLimit)
	process, err := mounttest.Start(cmd, dir, from.Host)
	if err != nil {
		restore()
		return nil, err
	}
	return &mounted{Process: process, pid: cmd.Process.Pid, restoreLimit: restore}, nil
}

// Usage covers all of the mount's processes.
func (m *mounted) Usage() usage { return usageOfTree(m.pid) }

// Close ends all of the mount's processes, so that nothing of it affects the next contender.
func (m *mounted) Close() {
	var others []int
	select {
	case <-m.Exited(): // Its ID may now belong to another process.
	default:
		others = descendants(m.pid)
	}
	m.Kill()
	for _, pid := range others {
		killAndWait(pid)
	}
	m.restoreLimit()
}

// keepSetting returns a function that gives a kernel setting its present value again. An older kernel may lack the setting.
func keepSetting(path string) (restore func()) {
	before, err := os.ReadFile(path)
	if err != nil {
		return func() {}
	}
	return func() {
		if now, _ := os.ReadFile(path); bytes.Equal(now, before) {
			return
		}
		if err := os.WriteFile(path, before, 0); err != nil {
			fmt.Fprintln(os.Stderr, "bench: restoring a kernel setting:", err)
		}
	}
}
