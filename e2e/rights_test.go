package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// as returns the flags of a mount whose requests carry a token.
func (w *world) as(token string) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, `{"access_token": %q}`, token) }))
	w.t.Cleanup(server.Close)
	return "--anonymous-access=false --token-url=" + server.URL
}

func (m *mounted) isDenied(name string) bool {
	_, err := os.ReadFile(m.Path(name))
	return err != nil
}

func TestOneReadableObjectOpensNoOther(t *testing.T) {
	w := newWorld(t)
	open, small, large := w.bucket.Put("open", []byte("x")), w.bucket.Put("secret-small", []byte("x")), w.bucket.PutSynthetic("secret-large", 3<<20)
	owner := w.mount(w.cached, w.as("owner"))
	owner.reads(open, small, large)
	owner.awaitCached(open, small, large)
	w.bucket.AllowToken("guest", "secret", gcssim.MayList)
	guest := w.mount(w.cached, w.as("guest"))
	guest.lists("", "open", "secret-large", "secret-small")
	guest.reads(open)
	for _, o := range []*gcssim.Object{small, large} {
		_, err := os.ReadFile(guest.Path(o.Name))
		w.fails(err, syscall.EACCES)
	}
	w.refuses(w.command("warm --pin", guest.Dir), "permission denied")
	w.want(owner.status().FileCache.PinnedFiles == 0, "the guest has left pins")
}

func TestRightEndsWhateverTheKernelHasCached(t *testing.T) {
	t.Parallel()
	revoke := func(w *world) { w.bucket.AllowToken("user", "", gcssim.MayList) }
	for name, c := range map[string]struct {
		flags string
		end   func(w *world)
	}{
		"profile":  {"--profile=aiml-serving", revoke},
		"no-open":  {"-o ro --kernel-read-path=no-open --metadata-cache-ttl-secs=-1", revoke},
		"snapshot": {"", revoke},
		"key":      {"", func(w *world) { w.bucket.DisableKey() }},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.bucket.ManagedKey = name == "key"
			files := []*gcssim.Object{w.bucket.Put("d/small", []byte("x")), w.bucket.PutSynthetic("d/large", 3<<20)}
			if c.flags == "" {
				w.run(w.command("snapshot create", w.connection(), "gs://data", w.path("snapshot")))
				c.flags = "--snapshot=" + w.path("snapshot")
			}
			m := w.mount(w.cached, w.as("user"), "--rights-ttl=1s", c.flags)
			m.reads(files...)
			c.end(w)
			w.eventually("the end of the right", func() bool { return m.isDenied("d/small") && m.isDenied("d/large") })
		})
	}
}

func TestInvalidateEndsAProof(t *testing.T) {
	w := newWorld(t)
	o, m := w.bucket.Put("d/f", []byte("x")), w.mount(w.cached, w.as("user"), "--profile=aiml-serving")
	m.reads(o)
	w.bucket.AllowToken("user", "", gcssim.MayList)
	m.invalidate("")
	m.lists("d", "f")
	w.eventually("the refusal", func() bool { return m.isDenied("d/f") })
}

func TestOverwriteAndAppendKeepANarrowACL(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		acl := []gcssim.Grant{{Entity: "user-owner@example.com", Role: "OWNER"}}
		m := w.mount()
		for name, script := range map[string]string{"overwritten": `echo new >"$1"`, "appended": `echo more >>"$1"`, "removed": `exec 3<"$1"; rm "$1"; cmp - "$2" <&3`} {
			o := w.bucket.PutObject(gcssim.Object{Name: name, ACL: acl}, noise(1, 3<<20))
			w.ok(os.WriteFile(w.path("copy"), o.Bytes(), 0o600))
			w.shell(script, m.Path(name), w.path("copy"))
		}
		for _, name := range w.bucket.Names() {
			o := w.bucket.Get(name)
			w.want(o == nil || strings.HasPrefix(name, ".") || reflect.DeepEqual(o.ACL, acl), "%s has another list", name)
		}
	})
}

func TestEvictRemovesTheBytesOfADeletedObject(t *testing.T) {
	w := newWorld(t)
	o, m := w.bucket.PutSynthetic("d/f", 3<<20), w.mount(w.cached)
	m.reads(o)
	m.awaitCached(o)
	w.bucket.Delete(o.Name)
	w.run(w.command("evict", m.Path("d")))
	w.want(m.status().FileCache.UsedBytes < o.Size, "the bytes are still cached")
}
