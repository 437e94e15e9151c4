package cli

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// shell runs commands in an empty directory. In a command line, $SIM stands for the flags that reach its simulated buckets.
type shell struct {
	*testing.T
	server *gcssim.Server
	bucket *gcssim.Bucket // called data
}

func newShell(t *testing.T) *shell {
	t.Helper()
	t.Chdir(t.TempDir())
	server, err := gcssim.Start()
	sh := &shell{T: t, server: server}
	sh.ok(err)
	t.Cleanup(server.Close)
	sh.bucket = server.Bucket("data")
	return sh
}

func (sh *shell) ok(err error) {
	sh.Helper()
	if err != nil {
		sh.Fatal(err)
	}
}

func (sh *shell) write(name, text string) {
	sh.Helper()
	sh.ok(os.WriteFile(name, []byte(text), 0o600))
}

// run returns both of a command's outputs, followed by its error.
func (sh *shell) run(line string) (string, error) {
	argv := strings.Fields(strings.ReplaceAll(line, "$SIM", "--anonymous-access --temp-dir=. --custom-endpoint="+sh.server.Endpoint))
	var out strings.Builder
	root := NewCommand(argv, mount.Hooks{})
	root.SetOut(&out)
	root.SetErr(&out)
	err := run(sh.Context(), root, argv)
	if err != nil {
		out.WriteString(err.Error())
	}
	return out.String(), err
}

func (sh *shell) matches(text string, patterns ...string) {
	sh.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			sh.Errorf("%s is not in %q", pattern, text)
		}
	}
}

func (sh *shell) succeeds(line string, patterns ...string) string {
	sh.Helper()
	out, err := sh.run("cistern " + line)
	if err != nil {
		sh.Fatalf("%s: %s", line, out)
	}
	sh.matches(out, patterns...)
	return out
}

func (sh *shell) fails(line string, patterns ...string) {
	sh.Helper()
	out, err := sh.run("cistern " + line)
	if err == nil {
		sh.Errorf("%s succeeded: %s", line, out)
	}
	sh.matches(out, patterns...)
}

func TestHelpVersionAndCompletion(t *testing.T) {
	sh := newShell(t)
	if help := sh.succeeds("--help", `^Mounting:\n  mount `, `^Caches:\n  warm `, `^Examples:`, ` --cache-dir `); strings.Contains(help, "experimental") {
		t.Errorf("the help shows rare options:\n%s", help)
	}
	sh.succeeds("--version", `^cistern version \S+$`)
	sh.succeeds("completion bash", `complete .* cistern$`)
	sh.succeeds("__complete wa", `^warm\t`)
}

func TestBadCommandLinesAreRefused(t *testing.T) {
	sh := newShell(t)
	sh.write("misspelt.yaml", "file-cache:\n  max-size-bm: 5\n")
	sh.write("twice.yaml", "cache-dir: a\ncache-dir: b\n")
	const node = "fleet config --listen=8443 --max-size-mb=1 --dir=node "
	for line, want := range map[string]string{
		"":                                      `^usage: cistern \[flags\] \[BUCKET\] MOUNTPOINT; see cistern --help$`,
		"cache":                                 `usage: cistern cache usage\|verify\|clear DIR`,
		"fleet":                                 `usage: cistern fleet config\|status`,
		"rescue":                                `usage: cistern rescue list\|upload\|drop`,
		"snapshot":                              `usage: cistern snapshot create\|info\|ls\|diff`,
		"warm":                                  `usage: cistern warm`,
		"evict":                                 `usage: cistern evict`,
		"demo --fleet dir":                      `usage: cistern demo`,
		"rescue upload":                         `usage: cistern rescue upload`,
		"rescue upload --all name":              `usage: cistern rescue upload`,
		"rescue upload --to=gs://data/f a b":    `exactly one NAME`,
		"rescue upload --to=gs://data a":        `gs://BUCKET/NAME`,
		"warm --metadata-onyl .":                `did you mean --metadata-only\?`,
		"warm --metadata-only --pin .":          `metadata-only pin`,
		"warm --shard 2/2 .":                    `I from 0 to N-1`,
		"warm --from-file=absent":               `cannot read the list of paths`,
		"warm --from-file=/dev/zero":            `line 1 is longer than`,
		"status .":                              `"\." is not inside a Cistern mount`,
		"unmount .":                             `"\." is not inside a Cistern mount`,
		"--cach-dir=x data mnt":                 `did you mean --cache-dir\?`,
		"--metadata-cache-ttl-secs=-2 data mnt": `--metadata-cache-ttl-secs cannot be "-2"`,
		"--offline data mnt":                    `--offline needs a --snapshot`,
		"gs://data/dir mnt":                     `--only-dir="dir"`,
		"--config-file=misspelt.yaml data mnt":  `line 2: .*max-size-bm.*max-size-mb`,
		"--config-file=twice.yaml data mnt":     `line 2: .*cache-dir`,
		"--config-file=/dev/zero data mnt":      `larger than 1 MiB`,
		"fleet status https://cache/path":       `without paths`,
		"fleet config --listen=8443":            `--max-size-mb`,
		node:                                    `--bucket`,
		node + "--bucket=_":                     `one whole bucket`,
		node + "--bucket=a --witness=gs://a/d/": `--witness`,
		node + "--bucket=a --dns-server=name":   `IP:PORT`,
	} {
		sh.fails(line, want)
	}
}

func TestConfigFileThatABackgroundProcessCannotReadIsRefused(t *testing.T) {
	sh := newShell(t)
	sh.write("config.yaml", "")
	file, err := os.Open("config.yaml")
	sh.ok(err)
	defer file.Close()
	if descriptor := fmt.Sprint("/dev/fd/", file.Fd()); !readableOnlyHere(descriptor) || readableOnlyHere("config.yaml") {
		t.Errorf("%s is not told from its file", descriptor)
	}
}

func TestProgramNameChoosesTheSyntaxAndTheMountType(t *testing.T) {
	if _, err := newShell(t).run("/sbin/mount.cistern data mnt -f -o ro"); !errors.Is(err, config.ErrFakeMount) {
		t.Errorf("got %v", err)
	}
	for program, want := range map[string]string{"/bin/cistern": "cistern", "mount.cistern": "cistern", "/bin/gcsfuse": "gcsfuse", "mount.gcsfuse": "gcsfuse"} {
		if got := mountSubtype(program); got != want {
			t.Errorf("%s mounts as %s", program, got)
		}
	}
}

func TestFleetConfigWritesFullPaths(t *testing.T) {
	sh := newShell(t)
	line := "fleet config --bucket=data --listen=8443 --max-size-mb=7 --dir=node --dns-server=127.0.0.1 --custom-endpoint=" + sh.server.Endpoint
	dir, err := filepath.Abs("node")
	sh.ok(err)
	sh.succeeds(line, `listen .*8443`, `max_size=7m`, regexp.QuoteMeta(dir))
	sh.succeeds(line + " --output=node/nginx.conf")
	written, err := os.ReadFile("node/nginx.conf")
	sh.ok(err)
	sh.matches(string(written), `listen .*8443`)
}

func TestFleetStatusFailsIfANodeIsDown(t *testing.T) {
	node := httptest.NewServer(http.NotFoundHandler())
	defer node.Close()
	sh := newShell(t)
	sh.fails("fleet status "+node.URL, `^Node +Hits`, `^`+node.URL+` +- .* down: `)
	sh.fails("fleet status --json "+node.URL, `"up":false`)
}

func TestStatusEscapesNamesAndShowsWhatIsWrong(t *testing.T) {
	text := describeStatus(&control.Status{
		MountPoint: "/mnt", ReadOnly: true, Path: "/\x1b[31m", Files: 1, Bytes: 1000, CachedBytes: 999, Advice: []string{"Do this."},
		Fleet:         &control.FleetStatus{Nodes: []control.FleetNode{{Up: true}, {URL: "https://b", Error: "refused"}}},
		Notifications: &control.NotificationStatus{Error: "denied", FallbackTTLSeconds: 5},
	})
	(&shell{T: t}).matches(text, `^Mount +gs://\* on /mnt, read-only`, `^Tree +/\\x1b\[31m has 1 file, .*not listed`, `^Cached +999 B \(99%\)$`,
		`1 of 2 nodes up`, `https://b is left out: refused`, `at most 5 s .*: denied$`, `^Advice +Do this\.$`)
}

func TestTopComparesTheLastIntervalWithTheWholeTime(t *testing.T) {
	before := control.Status{UptimeSeconds: 9, Waits: control.WaitStatus{BucketSeconds: 1.5}}
	now := control.Status{UptimeSeconds: 10, DownloadedBytes: 2048, Waits: control.WaitStatus{BucketSeconds: 2, Processes: []control.ProcessWait{{Seconds: 1}}}}
	(&shell{T: t}).matches(describeWaits(&before, &now), `^the bucket +50% +20%$`, `^Downloads +2.0 KiB/s`, `\(cannot be seen\)$`)
}
