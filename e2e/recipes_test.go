package e2e

import (
	"bytes"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/sim/fleetsim"
)

// recipe runs the commands under a heading of the manual, with this world's paths and server, and then reads the mount.
func (w *world) recipe(page, heading string, replacements ...string) []byte {
	w.t.Helper()
	w.bucket.Put("train/a/1", []byte("first "))
	w.bucket.Put("llm/2", []byte("second"))
	dir := w.newMountPoint()
	must(os.Mkdir(w.path("out"), 0o755))
	w.t.Cleanup(func() { _ = w.command("unmount", dir).Run() })
	_, section, _ := strings.Cut(string(value(os.ReadFile("../docs/"+page))), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	script := `cd "` + w.dir + `"; export GCE_METADATA_HOST=` + w.server.Host + ` RANK=0 N=1 PATH="$PATH:/usr/sbin" ` + strings.Join(w.env, " ") + `
		cistern() { case "$1 $2" in
			-*|snapshot*) command cistern "$@" ` + w.connection() + `;;
			"fleet config") command cistern "$@" --custom-endpoint=` + w.server.Endpoint + `;;
			*) command cistern "$@";;
		esac; }
		sudo() { "$@"; }
		python() { :; }
	`
	blocks := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1)
	w.want(len(blocks) > 0, "%s has no commands under %q", page, heading)
	replacements = append(replacements, "my-bucket", "data", "/mnt/ssd", w.dir, " /data", " "+dir, " /models", " "+dir, " /checkpoints", " "+dir)
	for _, block := range blocks {
		script += strings.NewReplacer(replacements...).Replace(block[1])
	}
	out := w.shell(script + `find "` + dir + `" -type f | xargs cat`)
	w.want(bytes.Contains(out, []byte("first ")), "it printed %s", out)
	return out
}

func TestRecipes(t *testing.T) {
	needRoot(t)
	t.Parallel()
	for _, heading := range []string{"Training", "A training run that can be repeated", "A machine without a network", "Serving a model", "Checkpoints", "Unpacking many small files", "A job on several machines", "Rolling out a new model"} {
		t.Run(heading, func(t *testing.T) { makeWorld(t, false).recipe("recipes.md", heading) })
	}
	t.Run("Notifications", func(t *testing.T) {
		w := makeWorld(t, false)
		p := w.startPubSub()
		w.recipe("fleet.md", "Notifications", "my-project", "p")
		w.want(len(p.subscriptions()) == 1, "the subscriptions are %v", p.subscriptions())
	})
}

func TestRecipeOfAFleet(t *testing.T) {
	needRoot(t)
	w := newWorld(t)
	_, err := fleetsim.Program()
	need(t, "nginx", err)
	_, _, err = fleetsim.WriteCertificate(w.dir)
	w.ok(err)
	free := value(net.Listen("tcp", "127.0.0.1:0"))
	must(free.Close())
	t.Cleanup(func() {
		text, _ := os.ReadFile(w.path("fleet/nginx.pid"))
		if pid, _ := strconv.Atoi(strings.TrimSpace(string(text))); pid > 0 {
			must(syscall.Kill(-pid, syscall.SIGKILL))
		}
	})
	address := free.Addr().String()
	out := w.recipe("fleet.md", "Setting up a fleet cache", "=8443", "="+address, "cache.internal:8443", address, "ca.crt", "node.crt", "fleet status", "fleet status --json "+w.path("mount1"))
	w.want(bytes.Contains(out, []byte(`"misses":1}`)), "it printed %s", out)
}
