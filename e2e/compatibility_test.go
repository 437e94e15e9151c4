package e2e

import (
	"crypto/rand"
	"encoding/json"
	"flag"
	"maps"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/app/cli"
	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/csi"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

var update = flag.Bool("update", false, "add new names to testdata/interface.txt")

func commandNames(c *cobra.Command) (names []string) {
	names = append(names, "command "+c.CommandPath())
	if c.Name() != "mount" { // it has the root's flags
		c.LocalFlags().VisitAll(func(f *pflag.Flag) {
			if f.Hidden && c.HasParent() { // it takes a mount's flags, which are the root's
				return
			}
			if names = append(names, "flag "+c.CommandPath()+" --"+f.Name); f.Shorthand != "" {
				names = append(names, "flag "+c.CommandPath()+" -"+f.Shorthand)
			}
		})
	}
	for _, sub := range c.Commands() {
		names = append(names, commandNames(sub)...)
	}
	return names
}

func fieldNames(prefix string, t reflect.Type) (names []string) {
	for field := range t.Fields() {
		if field.Anonymous {
			names = append(names, fieldNames(prefix, field.Type)...)
			continue
		}
		tag, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name := prefix + tag; field.Type.Kind() == reflect.Struct && field.Type != reflect.TypeFor[time.Time]() {
			names = append(names, fieldNames(name+".", field.Type)...)
		} else if kind := field.Type.Kind(); (kind == reflect.Pointer || kind == reflect.Slice) && field.Type.Elem().Kind() == reflect.Struct {
			names = append(names, fieldNames(name+".", field.Type.Elem())...)
		} else {
			names = append(names, name)
		}
	}
	return names
}

func TestInterfaceOnlyGrows(t *testing.T) {
	const list = "testdata/interface.txt"
	w := newWorld(t)
	w.startPubSub()
	m, get := w.serveMetrics("--prometheus-show-names", "--fleet-cache="+w.server.Host, "--notifications="+topic)
	m.eventually("the rankings of waits have a series", func() bool {
		m.lacks(rand.Text())
		return len(m.status().Waits.Processes) > 0
	})
	now := slices.Concat(commandNames(cli.NewCommand(nil, mount.Hooks{})), commandNames(csi.NewCommand()),
		fieldNames("json status ", reflect.TypeFor[control.Status]()), fieldNames("json cache ", reflect.TypeFor[diskcache.Report]()),
		fieldNames("json rescue ", reflect.TypeFor[rescue.File]()), fieldNames("json snapshot info ", reflect.TypeFor[snapshot.Info]()),
		fieldNames("json fleet status ", reflect.TypeFor[fleet.Report]()), fieldNames("json pins ", reflect.TypeFor[control.Pin]()),
		fieldNames("json snapshot ls ", reflect.TypeFor[cli.ListedObject]()), fieldNames("json snapshot diff ", reflect.TypeFor[cli.ListedDifference]()))
	for _, name := range config.Names() {
		if !strings.HasPrefix(name, "-") {
			now = append(now, "key "+name)
		}
	}
	for _, match := range regexp.MustCompile(`(?m)^# TYPE ((?:fs|gcs|file_cache|cistern)_\w+ \w+)`).FindAllStringSubmatch(get("/metrics"), -1) {
		now = append(now, "metric "+match[1])
	}
	promised := strings.Split(strings.TrimSpace(string(value(os.ReadFile(list)))), "\n")
	for _, name := range promised {
		if name != "" && !slices.Contains(now, name) {
			t.Errorf("%s has been released, and must keep working", name)
		}
	}
	if slices.Sort(now); *update && !t.Failed() {
		must(os.WriteFile(list, []byte(strings.Join(now, "\n")+"\n"), 0o644))
	} else if !t.Failed() && !slices.Equal(now, promised) {
		t.Errorf("%s lacks new names; add them with go test ./e2e -run InterfaceOnlyGrows -update", list)
	}
}

type sampleObject struct {
	Body        string            `json:"body"`
	ContentType string            `json:"contentType"`
	Metadata    map[string]string `json:"metadata"`
}

func bucketSample() (objects map[string]sampleObject) {
	must(json.Unmarshal(value(os.ReadFile("testdata/bucket-v1.json")), &objects))
	return objects
}

var sampleTime = time.Date(2024, 2, 29, 12, 0, 0, 123456789, time.UTC)

const sampleFlags = "--posix-metadata --enable-xattrs"

func TestBucketOfVersion1Opens(t *testing.T) {
	w := newWorld(t)
	for name, o := range bucketSample() {
		w.bucket.PutObject(gcssim.Object{Name: name, ContentType: o.ContentType, Metadata: o.Metadata}, []byte(o.Body))
	}
	m := w.mount(sampleFlags)
	m.lists("", "dir", "legacy-link", "link", "owned", "page.html")
	m.lists("dir")
	for _, name := range []string{"page.html", "link", "legacy-link"} {
		m.holds(name, []byte("hello\n"))
	}
	info, colour := m.stat("owned"), make([]byte, 10)
	w.want(m.stat("page.html").ModTime().Equal(sampleTime), "the time is %v", m.stat("page.html").ModTime())
	w.want(info.Mode() == 0o604 && info.Sys().(*syscall.Stat_t).Uid == 7 && info.Sys().(*syscall.Stat_t).Gid == 8, "got %+v", info)
	w.same("the attribute", colour[:value(unix.Getxattr(m.Path("owned"), "user.colour", colour))], []byte("red"))
}

func TestBucketIsWrittenAsVersion1(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	m, rich := w.mount(), w.mount(sampleFlags)
	w.ok(os.Mkdir(m.Path("dir"), 0o755))
	m.write("page.html", []byte("hello\n"))
	w.ok(os.Symlink("page.html", m.Path("link")))
	w.ok(os.Symlink("page.html", w.mount("--enable-standard-symlinks=false").Path("legacy-link")))
	rich.write("owned", []byte("text"))
	w.ok(os.Chmod(rich.Path("owned"), 0o604))
	w.ok(os.Chown(rich.Path("owned"), 7, 8))
	w.ok(unix.Setxattr(rich.Path("owned"), "user.colour", []byte("red"), 0))
	w.ok(os.Chtimes(rich.Path("owned"), sampleTime, sampleTime))
	w.ok(os.Chtimes(m.Path("page.html"), sampleTime, sampleTime))

	sample := bucketSample()
	w.holdsOnly(slices.Sorted(maps.Keys(sample))...)
	for name, want := range sample {
		o := w.bucket.Get(name)
		w.stored(name, []byte(want.Body))
		metadata := maps.Clone(o.Metadata)
		if want.Metadata["gcsfuse_mtime"] == "" { // version 1 allows a time on any object
			delete(metadata, "gcsfuse_mtime")
		}
		w.want(maps.Equal(metadata, want.Metadata) && (want.ContentType == "" || o.ContentType == want.ContentType), "%q is stored as %q, %v", name, o.ContentType, o.Metadata)
	}
}
