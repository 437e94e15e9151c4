// Package readpath chooses how the kernel reads a mount's files. It makes no system call and holds no lock.
package readpath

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
