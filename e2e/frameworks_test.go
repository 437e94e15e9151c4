//go:build frameworks

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

const checkpointBytes = 256 * mib

// checkpoint runs one rank of frameworks/checkpoints.py on each mount.
func (w *world) checkpoint(kind, action, name string, mounts ...*mounted) {
	w.t.Helper()
	var ranks errgroup.Group
	for rank, m := range mounts {
		cmd := exec.Command(os.Getenv("PYTHON"), "frameworks/checkpoints.py", kind, action, m.Path(name), fmt.Sprint(rank), w.path(action))
		cmd.Env, cmd.Stderr = append(os.Environ(), "GLOO_SOCKET_IFNAME=lo"), os.Stderr
		ranks.Go(cmd.Run)
	}
	w.ok(ranks.Wait())
}

// onEachStore runs a test on both stores, with and without write-back.
func onEachStore(t *testing.T, test func(w *world, flags string)) {
	t.Run("gcs", func(t *testing.T) { test(makeWorld(t, false), "") })
	t.Run("gcs with write-back", func(t *testing.T) { test(makeWorld(t, false), writeBack) })
	t.Run("s3", func(t *testing.T) { test(makeS3World(t, nameless), "") })
	t.Run("s3 with write-back", func(t *testing.T) { test(makeS3World(t, nameless), writeBack) })
}

func TestFrameworksWriteWhatAnotherMountReads(t *testing.T) {
	scripts := map[string]string{
		"safetensors": "checkpoints", "torch": "checkpoints", "hub-cache": "tools", "trainer": "tools", "orbax": "tools", "tensorboard": "tools",
	}
	for tool, script := range scripts {
		t.Run(tool, func(t *testing.T) {
			onEachStore(t, func(w *world, flags string) {
				for _, action := range []string{"save", "load"} {
					m := w.mount(w.cached, flags)
					cmd := exec.Command(os.Getenv("PYTHON"), "frameworks/"+script+".py", tool, action, m.Path("out"))
					cmd.Env = append(os.Environ(), "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1", "HF_HOME="+w.path("home"), "JAX_PLATFORMS=cpu")
					out, err := cmd.CombinedOutput()
					w.want(err == nil, "%s: %v\n%s", action, err, out)
					m.flush()
					w.cached += "-" + action // the reader must not find the writer's cache
				}
			})
		})
	}
}

func TestFrameworksShareACheckpointOnS3(t *testing.T) {
	w := makeS3World(t, nameless)
	w.checkpoint("distributed", "save", "step-1", w.mount(), w.mount())
	w.checkpoint("distributed", "load", "step-1", w.mount(), w.mount())
}

func TestFrameworksShareABucketWithTheAWSCLI(t *testing.T) {
	w := makeS3World(t, s3test.Disguise{})
	needTools(t, "aws")
	w.shell(`export AWS_ENDPOINT_URL="$4"; cd "$1"
		mkdir -p tree/d; head -c 70M /dev/urandom >tree/large; echo text >'tree/d/ü +%20'; : >tree/empty
		aws s3 sync --quiet tree "$3/theirs"; diff -r tree "$2/theirs"
		cp -r tree "$2/ours"; mv "$2/ours" "$2/moved"; aws s3 sync --quiet "$3/moved" back; diff -r tree back`, w.dir, w.mount().Dir, w.source(), w.s3.proxy.URL)
}

func TestFrameworksSendEachByteOnce(t *testing.T) {
	for _, c := range []struct {
		kind, name, flags string
		machines          int
	}{
		{"safetensors", "model.safetensors", "", 1},
		{"safetensors", "past-the-spool.safetensors", "--write-spool-max-size-mb=96", 1},
		{"torch", "model.pt", "", 1},
		{"distributed", "step-1", "", 2},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := newWorld(t)
			mountAll := func() (mounts []*mounted) {
				for range c.machines {
					mounts = append(mounts, w.mount(c.flags))
				}
				return mounts
			}
			w.checkpoint(c.kind, "save", c.name, mountAll()...)
			saved := w.server.Settle()
			w.checkpoint(c.kind, "load", c.name, mountAll()...)
			t.Logf("%.2f MiB up, %.2f MiB down, objects %q", float64(saved.Uploaded)/mib, float64(w.server.Settle().Downloaded)/mib, w.bucket.Names())
			w.want(saved.Uploaded >= checkpointBytes && saved.Uploaded < checkpointBytes+mib, "%d bytes were uploaded", saved.Uploaded)
			w.want(w.server.Unfinished() == 0 && !slices.ContainsFunc(w.bucket.Names(), bucket.IsTemp), "something is left in the bucket")
		})
	}
}
