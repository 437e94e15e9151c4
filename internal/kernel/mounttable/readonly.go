package mounttable

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// IsReadOnly looks for the file system whose device is MAJOR:MINOR in the mount table of every process
// that can be seen. It reports false if that is writable, or is in none of them.
func IsReadOnly(device string) bool {
	others, _ := filepath.Glob("/proc/[0-9]*")
	seen := map[string]bool{}
	for _, process := range append([]string{"/proc/self"}, others...) {
		namespace, err := os.Readlink(process + "/ns/mnt") // another user's process hides this, but not its table
		if err == nil && seen[namespace] {
			continue
		}
		seen[namespace] = true
		if m := findDevice(process+"/mountinfo", device); m != nil {
			// These are the options of the file system. A read-only bind mount says nothing of the others.
			return slices.Contains(strings.Split(m.VFSOptions, ","), "ro")
		}
	}
	return false
}

func findDevice(table, device string) *mountinfo.Info {
	file, err := os.Open(table)
	if err != nil {
		return nil
	}
	defer file.Close()
	found, _ := mountinfo.GetMountsFromReader(file, func(m *mountinfo.Info) (skip, stop bool) {
		matches := fmt.Sprintf("%d:%d", m.Major, m.Minor) == device
		return !matches, matches
	})
	if len(found) == 0 {
		return nil
	}
	return found[0]
}
