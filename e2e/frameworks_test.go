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
