package fusefs

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestLookupGivesAttributesAndTheirLives(t *testing.T) {
	withKernel(t, func(k *kernel) {
		f, d := k.lookup("f"), k.lookup("d")
		if f.Mode != syscall.S_IFREG|0o644 || f.Size != 3 || f.Blocks != 1 || f.Nlink != 1 || f.Owner != (fuse.Owner{Uid: 7, Gid: 8}) {
			k.Errorf("the file has %v", &f.Attr)
		}
		if f.EntryTimeout() != ttl || f.AttrTimeout() != ttl {
			k.Errorf("the file's name lasts %v, and its attributes %v", f.EntryTimeout(), f.AttrTimeout())
		}
		if d.Mode != syscall.S_IFDIR|0o755 || d.AttrTimeout() != forever {
			k.Errorf("the directory has %v for %v", &d.Attr, d.AttrTimeout())
		}
		var again fuse.AttrOut
		k.ok(k.fs.GetAttr(nil, &fuse.GetAttrIn{InHeader: *k.header(f.NodeId)}, &again))
		if again.Attr != f.Attr {
			k.Errorf("getattr gave %v, and lookup %v", &again.Attr, &f.Attr)
		}
	})
}

func TestOnlyLinuxGetsNegativeEntries(t *testing.T) {
	withKernel(t, func(k *kernel) {
		if e := k.lookup("absent"); e.NodeId != 0 || e.EntryTimeout() != ttl {
			k.Errorf("got node %d for %v", e.NodeId, e.EntryTimeout())
		}
	}, readOnly)
	withKernel(t, func(k *kernel) {
		k.gives(k.fs.Lookup(nil, k.header(root), "absent", new(fuse.EntryOut)), syscall.ENOENT)
	}, gVisor)
}

func TestForgottenNodeIsStale(t *testing.T) {
	withKernel(t, func(k *kernel) {
		node := k.lookup("f").NodeId
		k.fs.Forget(node, 1)
		k.gives(k.fs.GetAttr(nil, &fuse.GetAttrIn{InHeader: *k.header(node)}, new(fuse.AttrOut)), syscall.ESTALE)
	})
}

func TestSetAttrChangesOnlyWhatIsValid(t *testing.T) {
	withKernel(t, func(k *kernel) {
		node := k.lookup("f").NodeId
		got := k.setAttr(node, fuse.SetAttrInCommon{Valid: fuse.FATTR_MODE | fuse.FATTR_MTIME, Mode: 0o4600, Mtime: 1000, Owner: fuse.Owner{Uid: 1}})
		if got.Mode != syscall.S_IFREG|0o600 || !got.ModTime().Equal(time.Unix(1000, 0)) || got.Uid != 7 || got.Size != 3 {
			k.Errorf("got %v", &got.Attr)
		}
		if got = k.setAttr(node, fuse.SetAttrInCommon{Valid: fuse.FATTR_SIZE, Size: 1}); got.Size != 1 {
			k.Errorf("got %v", &got.Attr)
		}
		k.stored("f", "o")
	})
}

func (k *kernel) rename(from, to string, flags uint32) fuse.Status {
	return k.fs.Rename(nil, &fuse.RenameIn{InHeader: *k.header(root), Newdir: root, Flags: flags}, from, to)
}

func (k *kernel) mkdir(name string) fuse.Status {
	return k.fs.Mkdir(nil, &fuse.MkdirIn{InHeader: *k.header(root), Mode: 0o755}, name, new(fuse.EntryOut))
}

func TestNamesAreMadeMovedAndRemoved(t *testing.T) {
	withKernel(t, func(k *kernel) {
		var link fuse.EntryOut
		k.ok(k.fs.Symlink(nil, k.header(root), "d/inner", "link", &link))
		target, status := k.fs.Readlink(nil, k.header(link.NodeId))
		k.ok(status)
		if !link.IsSymlink() || string(target) != "d/inner" {
			k.Errorf("the link has %v, and leads to %q", &link.Attr, target)
		}
		k.ok(k.mkdir("kept"))
		k.ok(k.mkdir("removed"))
		k.ok(k.fs.Rmdir(nil, k.header(root), "removed"))
		k.ok(k.rename("f", "g", 0))
		k.ok(k.fs.Unlink(nil, k.header(root), "link"))
		if got := k.bucket.Names(); !slices.Equal(got, []string{"d/inner", "g", "kept/"}) {
			k.Errorf("the bucket has %q", got)
		}
	})
}

func TestRefusalsHaveTheirErrnos(t *testing.T) {
	withKernel(t, func(k *kernel) {
		k.bucket.Store("other", nil)
		entry := k.lookup("other")
		k.gives(k.fs.Link(nil, &fuse.LinkIn{InHeader: *k.header(root)}, "hard", &entry), syscall.EPERM)
		k.gives(k.fs.Mknod(nil, &fuse.MknodIn{InHeader: *k.header(root), Mode: syscall.S_IFIFO}, "pipe", &entry), syscall.EPERM)
		k.gives(k.rename("f", "other", unix.RENAME_EXCHANGE), syscall.EINVAL)
		k.gives(k.rename("f", "other", unix.RENAME_NOREPLACE), syscall.EEXIST)
		k.gives(k.fs.Rmdir(nil, k.header(root), "d"), syscall.ENOTEMPTY)
		k.gives(k.mkdir(strings.Repeat("n", 2000)), syscall.ENAMETOOLONG)
		k.gives(k.fs.Ioctl(nil, nil, nil, nil, nil), syscall.ENOTTY)
		k.stored("f", "old")
	})
}

func TestBucketErrorsHaveTheirErrnos(t *testing.T) {
	for err, want := range map[error]syscall.Errno{
		bucket.ErrPermission:  syscall.EACCES,
		bucket.ErrUnavailable: syscall.EIO,
		// An errno from a socket or a disk says nothing about the caller's file.
		fmt.Errorf("dial: %w", syscall.ENOENT): syscall.EIO,
	} {
		withKernel(t, func(k *kernel) {
			k.fail(buckettest.Fate{Err: err})
			k.gives(k.fs.Lookup(nil, k.header(root), "f", new(fuse.EntryOut)), want)
		})
	}
}

// list reads the root in replies of at most size bytes.
func (k *kernel) list(size uint32, plus bool) (names []string, entries []fuse.EntryOut) {
	k.Helper()
	var dir fuse.OpenOut
	k.ok(k.fs.OpenDir(nil, &fuse.OpenIn{InHeader: *k.header(root), Flags: uint32(os.O_RDONLY)}, &dir))
	defer k.fs.ReleaseDir(&fuse.ReleaseIn{InHeader: *k.header(root), Fh: dir.Fh})
	for offset := uint64(0); ; {
		in, out := &fuse.ReadIn{InHeader: *k.header(root), Fh: dir.Fh, Offset: offset, Size: size}, fuse.NewDirEntryList(make([]byte, size), offset)
		var found []fuse.DirEntry
		var err error
		if plus {
			var described []fuse.EntryOut
			k.ok(k.fs.ReadDirPlus(nil, in, out))
			found, described, err = fuse.ParseDirLookupEntries(out.Bytes())
			entries = append(entries, described...)
		} else {
			k.ok(k.fs.ReadDir(nil, in, out))
			found, err = fuse.ParseDirEntries(out.Bytes())
		}
		k.must(err)
		if len(found) == 0 {
			return names, entries
		}
		for _, e := range found {
			names, offset = append(names, e.Name), e.Off
		}
	}
}

func TestListingGivesEachNameOnceWhateverTheReplySize(t *testing.T) {
	withKernel(t, func(k *kernel) {
		want := []string{".", "..", "d", "f"}
		for i := range 20 {
			want = append(want, fmt.Sprintf("name-%02d", i))
			k.bucket.Store(want[len(want)-1], nil)
		}
		for _, size := range []uint32{400, 64 << 10} {
			plain, _ := k.list(size, false)
			described, entries := k.list(size, true)
			if !slices.Equal(plain, want) || !slices.Equal(described, want) {
				k.Fatalf("replies of %d bytes gave %q, and with attributes %q", size, plain, described)
			}
			if f := k.lookup("f"); entries[0].NodeId != 0 || entries[3].NodeId != f.NodeId || entries[3].Attr != f.Attr {
				k.Errorf("the listing describes the directory as %v, and the file as %v", &entries[0], &entries[3])
			}
		}
	})
}

func (k *kernel) setXattr(node uint64, name, value string, flags uint32) fuse.Status {
	return k.fs.SetXAttr(nil, &fuse.SetXAttrIn{InHeader: *k.header(node), Flags: flags}, name, []byte(value))
}

func TestXattrsFollowTheSystemCalls(t *testing.T) {
	withKernel(t, func(k *kernel) {
		node, buf := k.lookup("f").NodeId, make([]byte, 1024)
		k.gives(k.setXattr(node, "user.colour", "red", unix.XATTR_REPLACE), syscall.ENODATA)
		k.ok(k.setXattr(node, "user.colour", "red", unix.XATTR_CREATE))
		k.gives(k.setXattr(node, "user.colour", "blue", unix.XATTR_CREATE), syscall.EEXIST)
		k.gives(k.setXattr(node, "security.capability", "x", 0), syscall.ENOTSUP)
		for _, dest := range [][]byte{nil, buf} { // an empty buffer asks for the size
			size, status := k.fs.GetXAttr(nil, k.header(node), "user.colour", dest)
			if status != fuse.OK || size != 3 || dest != nil && string(dest[:size]) != "red" {
				k.Errorf("a buffer of %d bytes got %d and %v", len(dest), size, status)
			}
		}
		_, status := k.fs.GetXAttr(nil, k.header(node), "user.colour", buf[:2])
		k.gives(status, syscall.ERANGE)
		size, status := k.fs.ListXAttr(nil, k.header(node), buf)
		if status != fuse.OK || !strings.Contains(string(buf[:size]), "user.colour\x00") {
			k.Errorf("the list is %q, with %v", buf[:size], status)
		}
		k.gives(k.fs.RemoveXAttr(nil, k.header(node), "trusted.colour"), syscall.ENODATA)
		k.ok(k.fs.RemoveXAttr(nil, k.header(node), "user.colour"))
		_, status = k.fs.GetXAttr(nil, k.header(node), "user.colour", buf)
		k.gives(status, syscall.ENODATA)
	}, withXattrs)
}

func TestWithoutXattrsTheKernelStopsAsking(t *testing.T) {
	withKernel(t, func(k *kernel) {
		k.gives(k.setXattr(root, "user.colour", "red", 0), syscall.ENOSYS)
		k.gives(k.fs.RemoveXAttr(nil, k.header(root), "user.colour"), syscall.ENOSYS)
	})
}
