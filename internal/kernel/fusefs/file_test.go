package fusefs

import (
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestReadsEndAtTheEndOfTheFile(t *testing.T) {
	withKernel(t, func(k *kernel) {
		f := k.open("f", os.O_RDONLY)
		for offset, want := range map[uint64]string{0: "old", 2: "d", 3: "", 100: ""} {
			if got, status := f.read(offset); got != want || status != fuse.OK {
				k.Errorf("at %d, read %q with %v", offset, got, status)
			}
		}
		if inUse := replyBuffers.bytes.Load(); inUse != 0 {
			k.Errorf("%d bytes of buffers are still counted", inUse)
		}
	})
}

func TestFailedReadGivesItsErrno(t *testing.T) {
	withKernel(t, func(k *kernel) {
		f := k.open("f", os.O_RDONLY)
		k.fail(buckettest.Fate{Err: bucket.ErrPermission})
		_, status := f.read(0)
		k.gives(status, syscall.EACCES)
	})
}

func TestOpenFlags(t *testing.T) {
	const reader, passed = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH, fuse.FOPEN_PASSTHROUGH | fuse.FOPEN_NOFLUSH
	direct := func(s *setup) { s.DirectReads = true }
	for name, c := range map[string]struct {
		changes         []func(*setup)
		flags           int
		want, ifBacking uint32
	}{
		"reader":          {nil, os.O_RDONLY, reader, passed},
		"O_DIRECT":        {nil, syscall.O_DIRECT, reader, passed | fuse.FOPEN_DIRECT_IO},
		"disk has failed": {[]func(*setup){func(s *setup) { s.DiskWorks = func() bool { return false } }}, os.O_RDONLY, reader, passed | fuse.FOPEN_DIRECT_IO},
		"direct reads":    {[]func(*setup){direct}, os.O_RDONLY, reader | fuse.FOPEN_DIRECT_IO, passed},
		"writer":          {[]func(*setup){direct}, os.O_RDWR, fuse.FOPEN_KEEP_CACHE, passed},
	} {
		withKernel(t, func(k *kernel) {
			f := k.open("f", c.flags)
			if ifBacking := k.fs.flagsFor(readpath.Passthrough, uint32(c.flags)); f.OpenFlags != c.want || f.BackingID != 0 || ifBacking != c.ifBacking {
				k.Errorf("%s: got %v, and %#x with a backing file", name, &f.OpenOut, ifBacking)
			}
		}, c.changes...)
	}
}

func TestNoOpenEndsOpensAndFlushesButNotReads(t *testing.T) {
	withKernel(t, func(k *kernel) {
		f := file{kernel: k, node: k.lookup("f").NodeId}
		k.gives(k.fs.Open(nil, &fuse.OpenIn{InHeader: *k.header(f.node)}, new(fuse.OpenOut)), syscall.ENOSYS)
		k.gives(f.flush(), syscall.ENOSYS)
		if got, status := f.read(0); got != "old" || k.fs.ns.Files.IsOpen(k.fs.node(f.node)) {
			k.Errorf("read %q with %v, or the file counts as open", got, status)
		}
	}, readOnly, func(s *setup) { s.Want = readpath.NoOpen })
}

func TestWritesReachTheBucketAtFlushAndFsync(t *testing.T) {
	withKernel(t, func(k *kernel) {
		f := k.create("new")
		f.write(0, "one")
		if k.bucket.Object("new") != nil {
			k.Fatal("the file was stored before its flush")
		}
		k.ok(k.fs.Fsync(nil, &fuse.FsyncIn{InHeader: *k.header(f.node), Fh: f.Fh}))
		k.stored("new", "one")
		f.write(3, "two")
		k.ok(k.open("new", os.O_RDONLY).flush())
		k.stored("new", "one")
		k.ok(f.flush())
		k.stored("new", "onetwo")
		f.release()
	})
}

func TestTruncatingOpenEmptiesEvenForAReader(t *testing.T) {
	for _, mode := range []int{os.O_WRONLY, os.O_RDONLY} {
		withKernel(t, func(k *kernel) {
			k.caller = uint32(os.Getpid())
			f := k.open("f", mode|os.O_TRUNC)
			k.stored("f", "old")
			k.ok(f.flush())
			k.stored("f", "")
		})
	}
}

func TestAnotherPIDNamespacesIDsAreNotTrusted(t *testing.T) {
	withKernel(t, func(k *kernel) {
		k.fs.point.byParent, k.caller = true, uint32(os.Getpid())
		f := k.open("f", os.O_WRONLY|os.O_TRUNC)
		k.ok(f.flush()) // The caller may have another descriptor, so the emptied file is not yet stored.
		k.stored("f", "old")
	})
}

func TestFlushAfterAnotherClientsWriteIsStale(t *testing.T) {
	withKernel(t, func(k *kernel) {
		f := k.open("f", os.O_WRONLY|os.O_TRUNC)
		f.write(0, "ours")
		k.bucket.Store("f", []byte("theirs"))
		k.gives(f.flush(), syscall.ESTALE)
		k.stored("f", "theirs")
	})
}

func TestFallocateOnlyExtends(t *testing.T) {
	withKernel(t, func(k *kernel) {
		f := k.open("f", os.O_WRONLY)
		allocate := func(length uint64, mode uint32) fuse.Status {
			return k.fs.Fallocate(nil, &fuse.FallocateIn{InHeader: *k.header(f.node), Fh: f.Fh, Length: length, Mode: mode})
		}
		k.ok(allocate(5, 0))
		k.ok(allocate(1, 0))
		k.ok(allocate(100, unix.FALLOC_FL_KEEP_SIZE))
		k.gives(allocate(1, unix.FALLOC_FL_KEEP_SIZE|unix.FALLOC_FL_PUNCH_HOLE), syscall.ENOTSUP)
		k.ok(f.flush())
		k.stored("f", "old\x00\x00")
	})
}

func TestCopyToAnotherOffsetIsLeftToTheKernel(t *testing.T) {
	withKernel(t, func(k *kernel) {
		from, to := k.open("f", os.O_RDONLY), k.create("copy")
		_, status := k.fs.CopyFileRange(nil, &fuse.CopyFileRangeIn{InHeader: *k.header(from.node), FhIn: from.Fh, NodeIdOut: to.node, FhOut: to.Fh, OffOut: 1, Len: 3})
		k.gives(status, syscall.ENOTSUP)
	})
}

func TestResentOpenLeavesOneHandle(t *testing.T) {
	withKernel(t, func(k *kernel) {
		f := k.open("f", os.O_RDONLY)
		var again fuse.OpenOut
		k.ok(k.fs.Open(nil, &fuse.OpenIn{InHeader: fuse.InHeader{NodeId: f.node, Unique: k.unique | resent}}, &again))
		f.release()
		if again.Fh != f.Fh || k.fs.ns.Files.IsOpen(k.fs.node(f.node)) {
			k.Errorf("the handles are %d and %d, or the file is still open", f.Fh, again.Fh)
		}
	})
}

func TestGVisorsOverwriteKeepsTheOldObjectUntilItsClose(t *testing.T) {
	withKernel(t, func(k *kernel) {
		k.setAttr(k.lookup("f").NodeId, fuse.SetAttrInCommon{Valid: fuse.FATTR_SIZE})
		f := k.open("f", os.O_WRONLY)
		time.Sleep(time.Minute)
		f.write(0, "n")
		k.stored("f", "old")
		k.ok(f.flush())
		k.stored("f", "n")
	}, gVisor)
}
