package fusefs

import (
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/kernel/readpath"
)

func TestMountWordsBecomeFlagsOrText(t *testing.T) {
	direct, viaHelper := mountOptions(Options{
		Settings: readpath.Settings{ReadOnly: true}, Log: slog.New(slog.DiscardHandler),
		Words: []string{"noatime", "diratime", "fsname=data", "max_read=65536", "auto_unmount", "context=x"},
	})
	if direct.DirectMountFlags != unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOATIME|unix.MS_RDONLY || !slices.Equal(direct.Options, []string{"default_permissions", "context=x"}) {
		t.Errorf("mount(2) gets %#x and %q", direct.DirectMountFlags, direct.Options)
	}
	if !slices.Equal(viaHelper.Options, []string{"noatime", "ro", "default_permissions", "context=x"}) {
		t.Errorf("fusermount3 gets %q", viaHelper.Options)
	}
	if direct.FsName != "data" || direct.MaxWrite != 65536 {
		t.Errorf("the name is %q, and a request has up to %d bytes", direct.FsName, direct.MaxWrite)
	}
}

func TestCapabilitiesFollowTheOptions(t *testing.T) {
	for name, c := range map[string]struct {
		settings        readpath.Settings
		extra, disabled uint64
	}{
		"writable":       {readpath.Settings{}, fuse.CAP_ATOMIC_O_TRUNC, 0},
		"direct reads":   {readpath.Settings{ReadOnly: true, DirectReads: true}, fuse.CAP_DIRECT_IO_ALLOW_MMAP, 0},
		"no passthrough": {readpath.Settings{ReadOnly: true, NoPassthrough: "no cache"}, 0, fuse.CAP_PASSTHROUGH},
	} {
		got, _ := mountOptions(Options{Settings: c.settings, Log: slog.New(slog.DiscardHandler)})
		if got.ExtraCapabilities != c.extra || got.DisabledCapabilities != c.disabled {
			t.Errorf("%s: asks for %#x, and declines %#x", name, got.ExtraCapabilities, got.DisabledCapabilities)
		}
	}
}

func TestOnlyAFUSEDescriptorCountsAsMounted(t *testing.T) {
	for _, name := range []string{"/dev/fd/1", "/dev/fd/one"} {
		if _, err := MountedByParent(name); err == nil || !strings.Contains(err.Error(), "is not an open descriptor of /dev/fuse") {
			t.Errorf("%s: got %v", name, err)
		}
	}
	if file, err := MountedByParent(t.TempDir()); file != nil || err != nil {
		t.Errorf("a directory gave %v and %v", file, err)
	}
}
