package csi

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/csi/cgroup"
)

const (
	mib       = 1 << 20
	unlimited = -1
	// leastMemoryMB holds a supervisor, two servers during an upgrade, and the smallest buffers.
	leastMemoryMB = 256
	// mostMB keeps a size in bytes from overflowing.
	mostMB = 1 << 40
)

// shares are the most that one volume may take of the node, in MiB. In options, 0 asks for the default.
type shares struct {
	pins, spool, memory int64
	// rescued is for all the ended volumes of a namespace together, since anyone can make a pod again.
	rescued int64
}

// capacity is what the node has, in MiB.
type capacity struct{ cache, tempDisk, memory int64 }

func measure(o *options) (capacity, error) {
	var info unix.Sysinfo_t
	err := unix.Sysinfo(&info)
	cacheDisk, cacheErr := diskMB(o.cacheDir)
	tempDisk, tempErr := diskMB(o.tempDir)
	c := capacity{cache: cacheDisk, tempDisk: tempDisk, memory: int64(info.Totalram * uint64(info.Unit) / mib)}
	if o.cacheMB > 0 {
		c.cache = min(o.cacheMB, cacheDisk)
	}
	return c, errors.Join(err, cacheErr, tempErr)
}

// diskMB returns the size of the file system that has dir, or would have it.
func diskMB(dir string) (int64, error) {
	var st unix.Statfs_t
	err := unix.Statfs(dir, &st)
	switch {
	case errors.Is(err, fs.ErrNotExist) && dir != "/":
		return diskMB(filepath.Dir(dir))
	case err != nil:
		return 0, fmt.Errorf("cannot measure the disk of %s: %w", dir, err)
	}
	return int64(st.Blocks) * st.Frsize / mib, nil
}

// resolve checks the operator's shares, and fills in the others.
func (s shares) resolve(node capacity) (shares, error) {
	switch {
	case min(s.pins, s.spool, s.memory, s.rescued) < unlimited, max(s.pins, s.spool, s.memory, s.rescued) > mostMB:
		return s, errors.New("a share is a number of MiB, 0 for the default, or -1 for no limit")
	case s.memory > 0 && s.memory < leastMemoryMB:
		return s, fmt.Errorf("--volume-memory-mb must be at least %d", leastMemoryMB)
	}
	s.pins = cmp.Or(s.pins, max(node.cache/4, 1))
	s.spool = cmp.Or(s.spool, max(node.tempDisk/4, 1))
	s.rescued = cmp.Or(s.rescued, max(node.tempDisk/8, 1))
	s.memory = cmp.Or(s.memory, max(node.memory/8, 2*leastMemoryMB))
	return s, nil
}

// limitFlags come before the operator's --mount-flag, which therefore wins.
func (d *driver) limitFlags() []string {
	return []string{
		fmt.Sprint("--file-cache-max-pinned-mb=", d.shares.pins), fmt.Sprint("--write-spool-max-size-mb=", d.shares.spool),
		fmt.Sprint("--min-free-percent=", d.opts.minFreePercent), fmt.Sprint("--rights-ttl=", d.opts.rightsTTL),
	}
}

// cgroupLimits weighs the mounts as a quarter of the node's cores, since every pod's reads wait for them.
func (s shares) cgroupLimits() cgroup.Limits {
	return cgroup.Limits{Memory: max(s.memory*mib, unlimited), Cores: runtime.NumCPU() / 4}
}

// environment has a mount collect its garbage before the kernel would kill it.
func (s shares) environment() []string {
	if s.memory == unlimited {
		return nil
	}
	return []string{fmt.Sprintf("GOMEMLIMIT=%dMiB", s.memory*5/8)}
}

// reportOOMKills requires the volume's lock.
func (d *driver) reportOOMKills(v volume, r *record) error {
	kills := d.cgroups.OOMKills(v.id())
	if kills <= r.OOMKills {
		return nil
	}
	d.log.Error("the kernel killed a process of the volume for lack of memory; --volume-memory-mb sets its share",
		"volume", r.String(), "kills", kills, "share-mb", d.shares.memory)
	r.OOMKills = kills
	return v.writeRecord(r)
}
