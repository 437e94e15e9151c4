// Package readpath chooses how the kernel reads a mount's files. It makes no system call and holds no lock.
package readpath

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/filetype"
)

// No-open saves two messages at each open of a small file, which matters only if the file is cached. Passthrough
// saves about as much for each bytesPerOpen of a large file. A mount changes once no-open would have saved more.
const smallOpensForNoOpen, bytesPerOpen = 256, 256 << 10

// Path is a way for the kernel to read cached files.
type Path string

// The values of --kernel-read-path.
const (
	// Auto leaves the choice to this package.
	Auto Path = "auto"
	// Passthrough has the kernel read large files straight from the file cache.
	Passthrough Path = "passthrough"
	// NoOpen has the kernel open files without a request. It cannot be undone, and it ends passthrough.
	NoOpen Path = "no-open"
	// PageCache has the kernel send every open, and keep the pages that it has read.
	PageCache Path = "page-cache"
)

// Settings are the options of a mount that bear on the choice.
type Settings struct {
	Want            Path
	ReadOnly        bool
	DirectReads     bool
	CheckAtOpen     bool
	StopLoadAtClose bool
	// WritablePassthroughFrom is the least size of a file that a writable mount passes through.
	WritablePassthroughFrom int64
	// NoPassthrough says why the file cache rules passthrough out. It is "" if it does not.
	NoPassthrough string
}

// Kernel is what the kernel can do for a mount.
type Kernel struct {
	Passthrough, NoOpen bool
	DirectMmap          bool // a file that is opened for direct I/O can be mapped
	Privileged          bool // this process may register files for passthrough
	Release             string
	// AvoidReclaim keeps this process from reclaiming files, and reports whether it could.
	AvoidReclaim func() bool
	// MountedByParent says that another process has mounted, so the mount may be read-only although Settings is not.
	MountedByParent bool
	// OpensEnded says that an earlier server of the mount has chosen NoOpen.
	OpensEnded bool
}

// Policy is the choice for one mount, and what may still change it.
type Policy struct {
	Path   Path
	Reason string
	// DirectIO says that files which are not passed through bypass the page cache.
	DirectIO bool

	settings      Settings
	noOpenAllowed bool // now, or on a writable mount once that proves to be read-only
}

// Choose returns the policy with which a mount starts.
func Choose(s Settings, k Kernel) Policy {
	p := Policy{DirectIO: s.DirectReads && k.DirectMmap, settings: s}
	noPassthrough, noNoOpen := whyNoPassthrough(s, k), whyNoNoOpen(s, k)
	mayProveReadOnly := k.MountedByParent && s.Want != PageCache && s.Want != Passthrough
	p.noOpenAllowed = noNoOpen == "" && (s.ReadOnly || mayProveReadOnly)
	if !s.ReadOnly {
		noNoOpen = "no-open needs -o ro"
	}
	if p.noOpenAllowed && reclaimDeadlocks(k.Release) {
		protected := k.AvoidReclaim()
		if !protected && s.Want != NoOpen {
			p.noOpenAllowed, noNoOpen = false, "no-open could deadlock Linux "+k.Release+" without CAP_SYS_RESOURCE"
		}
	}
	switch {
	case k.OpensEnded:
		p.Path, p.Reason = NoOpen, "an earlier server of this mount chose it"
	case s.Want == PageCache, s.Want == NoOpen && noNoOpen == "", s.Want == Passthrough && noPassthrough == "":
		p.Path, p.Reason, p.noOpenAllowed = s.Want, "--kernel-read-path asks for it", false
	case noPassthrough == "":
		p.Path, p.Reason, p.noOpenAllowed = Passthrough, "the kernel reads large cached files straight from the cache's disk", noNoOpen == ""
	case noNoOpen == "":
		p.Path, p.Reason = NoOpen, noPassthrough
	default:
		p.Path, p.Reason = PageCache, noPassthrough+", and "+noNoOpen
	}
	return p
}

func whyNoPassthrough(s Settings, k Kernel) string {
	switch {
	case s.NoPassthrough != "":
		return s.NoPassthrough
	case !k.Passthrough:
		return "passthrough needs Linux 6.9 or later, built with CONFIG_FUSE_PASSTHROUGH"
	case !k.Privileged:
		return "passthrough needs CAP_SYS_ADMIN"
	}
	return ""
}

// whyNoNoOpen returns what would rule no-open out even on a read-only mount, or "".
func whyNoNoOpen(s Settings, k Kernel) string {
	switch {
	case s.CheckAtOpen:
		return "--strong-consistency-on-open needs to see every open"
	case s.StopLoadAtClose:
		return "--file-cache-stop-load-at-close needs to see every close"
	case !k.NoOpen:
		return "this kernel cannot open files by itself"
	case s.DirectReads && k.DirectMmap:
		return "--experimental-o-direct needs to see every open"
	}
	return ""
}

// reclaimDeadlocks reports whether a kernel has CVE-2025-68821. Without opens, it keeps no reference to a file that it
// reads ahead in. A thread of this process can then reclaim the file, and wait for a read that only it can answer.
func reclaimDeadlocks(release string) bool {
	v := make([]int, 3)
	_, _ = fmt.Sscanf(release, "%d.%d.%d", &v[0], &v[1], &v[2]) // a missing number counts as 0
	backported := v[0] == 6 && (v[1] == 6 && v[2] >= 120 || v[1] == 12 && v[2] >= 64)
	return !backported && slices.Compare(v, []int{6, 18, 3}) < 0
}

// CheckReadOnly returns the policy for a mount's first open, when a sidecar can first see whether its mount is read-only.
func (p Policy) CheckReadOnly(isReadOnly func() bool) Policy {
	if p.Path == PageCache && p.noOpenAllowed && isReadOnly() {
		p.Path, p.Reason = NoOpen, "the mount has turned out to be read-only"
	}
	return p
}

// MayPassThrough reports whether a stored file is large enough for passthrough, and the mount uses that.
func (p Policy) MayPassThrough(size int64) bool {
	return p.Path == Passthrough && size > diskcache.SmallSize && (p.settings.ReadOnly || size >= p.settings.WritablePassthroughFrom)
}

// Suits reports whether passthrough is safe for a type of file. Its readers would see no change to the file,
// so the mount refuses to write it, and another client's appends do not show.
func (p Policy) Suits(t filetype.Type) bool {
	return t == filetype.Weights || p.settings.ReadOnly && t != filetype.Log
}

// CountsIfCached reports whether the open of a cached file of this size would count towards no-open.
func (p Policy) CountsIfCached(size int64) bool {
	return p.Path == Passthrough && p.noOpenAllowed && size <= diskcache.SmallSize
}

// Tally counts the opens of a mount, to find out whether no-open would save more than passthrough. It is safe for concurrent use.
type Tally struct{ smallOpens, largeBytes atomic.Int64 }

// Opened counts an open, and reports whether the mount should now use p.WithoutOpens. It can once no file is passed through.
func (t *Tally) Opened(p Policy, size int64, cached bool) (favoursNoOpen bool) {
	if size > diskcache.SmallSize {
		t.largeBytes.Add(size)
	}
	if !cached || !p.CountsIfCached(size) {
		return false
	}
	smallOpens := t.smallOpens.Add(1)
	return smallOpens >= max(smallOpensForNoOpen, t.largeBytes.Load()/bytesPerOpen)
}

// WithoutOpens returns the policy that a Tally has found better.
func (p Policy) WithoutOpens() Policy {
	p.Path, p.Reason = NoOpen, "most files that are opened are small, and cached"
	return p
}

// Refused returns the policy after the kernel has refused a cache file for a reason that will last.
func (p Policy) Refused(cause error) Policy {
	p.Path, p.Reason = PageCache, fmt.Sprintf("the kernel refuses passthrough to the cache's file system (%v)", cause)
	return p
}
