package packaging_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

var names = []string{"/usr/bin/gcsfuse", "/usr/sbin/mount.gcsfuse", "/usr/sbin/mount.fuse.gcsfuse"}

// system is a scratch root directory that holds Cistern's program.
type system struct {
	*testing.T
	root, shims string
}

func newSystem(t *testing.T) system {
	help, _ := exec.Command("update-alternatives", "--help").Output()
	if !strings.Contains(string(help), "--root") {
		t.Skip("needs Debian's update-alternatives, with --root")
	}
	program, err := exec.LookPath("update-alternatives")
	s := system{T: t, root: t.TempDir(), shims: t.TempDir()}
	s.must(err)
	for _, dir := range []string{"usr/bin", "usr/sbin", "etc/alternatives", "var/lib/dpkg/alternatives", "var/log"} {
		s.must(os.MkdirAll(filepath.Join(s.root, dir), 0o755))
	}
	s.must(os.Symlink("usr/sbin", s.root+"/sbin"))
	s.must(os.WriteFile(s.root+"/usr/bin/cistern", []byte("cistern"), 0o755))
	// The shim names the root itself, so that no script can change this machine.
	shim := fmt.Sprintf("#!/bin/sh\nexec %q --root %q \"$@\"\n", program, s.root)
	s.must(os.WriteFile(s.shims+"/update-alternatives", []byte(shim), 0o755))
	return s
}

func (s system) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s system) run(script, argument string) {
	s.Helper()
	cmd := exec.Command("sh", script, argument)
	cmd.Env = []string{"DPKG_ROOT=" + s.root, "PATH=" + s.shims + ":" + os.Getenv("PATH")}
	output, err := cmd.CombinedOutput()
	if err != nil {
		s.Fatalf("%s %s: %v\n%s", script, argument, err, output)
	}
}

// installGcsfuse lays out its files as its package does, over any that are there.
func (s system) installGcsfuse() {
	for _, name := range names {
		s.must(os.RemoveAll(s.root + name))
	}
	s.must(os.WriteFile(s.root+"/usr/bin/gcsfuse", []byte("gcsfuse"), 0o755))
	s.must(os.WriteFile(s.root+"/sbin/mount.gcsfuse", []byte("gcsfuse"), 0o755))
	s.must(os.Symlink("/sbin/mount.gcsfuse", s.root+"/sbin/mount.fuse.gcsfuse"))
}

// program returns the content of the file that name leads to within the root.
func (s system) program(name string) string {
	target, err := os.Readlink(s.root + name)
	if err == nil {
		return s.program(target)
	}
	content, err := os.ReadFile(s.root + name)
	if err != nil {
		return err.Error()
	}
	return string(content)
}

func (s system) wantProgram(want string) {
	s.Helper()
	for _, name := range names {
		if got := s.program(name); got != want {
			s.Errorf("%s leads to %s, want %s", name, got, want)
		}
	}
}

func (s system) wantAbsent(names ...string) {
	s.Helper()
	for _, name := range names {
		if _, err := os.Lstat(s.root + name); !errors.Is(err, fs.ErrNotExist) {
			s.Errorf("%s is left: %v", name, err)
		}
	}
}

// packager is how dpkg or rpm calls the scripts.
type packager struct{ install, upgrade, remove func(system) }

var packagers = map[string]packager{
	"dpkg": {
		install: func(s system) { s.run("postinstall", "configure") },
		upgrade: func(s system) { s.run("preremove", "upgrade"); s.run("postinstall", "configure") },
		remove:  func(s system) { s.run("preremove", "remove") },
	},
	"rpm": {
		install: func(s system) { s.run("postinstall", "1") },
		upgrade: func(s system) { s.run("postinstall", "2"); s.run("preremove", "1") },
		remove:  func(s system) { s.run("preremove", "0") },
	},
}

func withEachPackager(t *testing.T, test func(system, packager)) {
	for name, p := range packagers {
		t.Run(name, func(t *testing.T) { test(newSystem(t), p) })
	}
}

func TestNamesLastFromInstallationToRemoval(t *testing.T) {
	withEachPackager(t, func(s system, p packager) {
		p.install(s)
		s.wantProgram("cistern")
		p.upgrade(s)
		s.wantProgram("cistern")
		p.remove(s)
		s.wantAbsent(names...)
	})
}

func TestGcsfuseInstalledEarlierIsKept(t *testing.T) {
	withEachPackager(t, func(s system, p packager) {
		s.installGcsfuse()
		for _, step := range []func(system){p.install, p.upgrade, p.remove} {
			step(s)
			s.wantProgram("gcsfuse")
		}
	})
}

func TestGcsfuseInstalledLaterIsKept(t *testing.T) {
	withEachPackager(t, func(s system, p packager) {
		p.install(s)
		s.installGcsfuse()
		for _, step := range []func(system){p.upgrade, p.remove} {
			step(s)
			s.wantProgram("gcsfuse")
		}
		s.wantAbsent("/etc/alternatives/gcsfuse", "/usr/bin/gcsfuse.cistern-kept")
	})
}
