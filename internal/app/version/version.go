// Package version says which release this program is.
package version

import (
	"runtime/debug"
	"strings"
)

// String is the module's version, which the go command takes from git.
func String() string {
	if info, ok := debug.ReadBuildInfo(); ok && strings.HasPrefix(info.Main.Version, "v") {
		return info.Main.Version[1:]
	}
	return "devel"
}
