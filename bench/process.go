package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// usage is what a tree of processes has used since it started.
type usage struct {
	peakMiB float64
	cpu     time.Duration
}

// usageOfTree adds up a process and its descendants. The peak is an upper bound, since pages that they share count for each.
func usageOfTree(root int) (total usage) {
	var fileMiB float64
	for _, pid := range append(descendants(root), root) {
		u := mounttest.UsageOf(pid)
		total.peakMiB += u.PeakMiB
		total.cpu += u.CPU
		fileMiB = max(fileMiB, u.FileMiB) // A supervisor and its server hold the same journal, which is a file in memory.
	}
	total.peakMiB += fileMiB
	return total
}

// descendants returns the IDs of a process's children, of their children, and so on.
func descendants(root int) []int {
	children := map[int][]int{}
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		status, _ := os.ReadFile(dir + "/status")
		_, rest, _ := strings.Cut(string(status), "\nPPid:")
		var parent int
		if _, err := fmt.Sscan(rest, &parent); err == nil {
			children[parent] = append(children[parent], pid)
		}
	}
	found := children[root]
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i]]...)
	}
	return found
}

// killAndWait ends a process that is not a child of this one, and for which wait(2) therefore does not work.
func killAndWait(pid int) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	_ = unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0)
	for {
		_, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(stepTimeout.Milliseconds()))
		if !errors.Is(err, unix.EINTR) {
			return
		}
	}
}
