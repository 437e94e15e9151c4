package fusefs

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
	"kernel.org/pub/linux/libs/security/libcap/psx"
)

// Without opens, some kernels hold no reference to a file while they read ahead in it (CVE-2025-68821). A thread of
// this process that needs memory can then reclaim the file, and wait for ever for a read that only it can answer.

// reclaimFixes are the first releases with the fix, in the series that were given it. Later series all have it.
var reclaimFixes = [][]int{{6, 6, 120}, {6, 12, 64}, {6, 18, 3}}

// avoidReclaimDeadlock returns why no-open is unsafe, or "" if the kernel has the fix or protect has succeeded.
func avoidReclaimDeadlock(release string, protect func() error) (hazard string) {
	version := make([]int, 3)
	_, _ = fmt.Sscanf(release, "%d.%d.%d", &version[0], &version[1], &version[2]) // what is missing counts as 0
	fixed := slices.Compare(version, reclaimFixes[len(reclaimFixes)-1]) >= 0 || slices.ContainsFunc(reclaimFixes, func(fix []int) bool {
		return slices.Equal(version[:2], fix[:2]) && version[2] >= fix[2]
	})
	if fixed || protect() == nil {
		return ""
	}
	return "no-open could deadlock Linux " + release + " without CAP_SYS_RESOURCE"
}

func kernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // it fails only for a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}

// becomeIOFlusher keeps every thread, and those that they start, from reclaiming files.
func becomeIOFlusher() error {
	_, _, errno := psx.Syscall6(unix.SYS_PRCTL, unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}
