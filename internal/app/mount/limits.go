package mount

import (
	"cmp"
	"math"
	"runtime"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/app/config"
)

const (
	mib = 1 << 20
	// unlimitedWorkers stands for a count of -1, where something has to be allocated for each.
	unlimitedWorkers = 1024
	// nodesPerStatByte ties the nodes that the kernel holds to the stat cache, so that about as many fit in each.
	nodesPerStatByte = 3
	minNodeBytes     = 4 * mib
	// ownFiles is the descriptors that a process needs whatever it does.
	ownFiles = 16
)

// limits shares the process's memory and descriptors out, so that no part can starve another.
type limits struct {
	buffers, nodes                  int64 // bytes
	lists                           int64 // bytes, for the paths and files of one warm or prefetch list, or the changes of a write-back queue
	spoolFiles, sockets, cacheFiles int
}

func chooseLimits(cfg *config.Config) limits {
	memory := int64(math.MaxInt64)
	limit, err := memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem)()
	if err == nil {
		memory = int64(min(limit, math.MaxInt64))
	}
	// Most of a container's memory is left to the job. Each core gets enough buffers for a few streams.
	share := max(memory/8, 16*mib)
	buffers := cmp.Or(cfg.BufferMemory, min(max(64*mib*int64(runtime.GOMAXPROCS(0)), 160*mib), share))

	nodes := min(max(min(cfg.Metadata.StatCacheSize, share)*nodesPerStatByte, minNodeBytes), share)
	if cfg.Snapshot != "" { // its nodes never go stale, and need no entry in the stat cache
		nodes = share
	}

	var files unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files)
	spare := int(max(min(files.Cur, math.MaxInt32), 2*ownFiles)) - ownFiles
	return limits{
		buffers:    buffers - buffers/5, // the rest is for the kernel's requests
		nodes:      nodes,
		lists:      memory / 4,
		spoolFiles: spare / 2, sockets: spare / 4, cacheFiles: spare / 8, // and an eighth for those that are open for a moment
	}
}
