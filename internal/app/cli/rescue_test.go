package cli

import (
	"os"
	"slices"
	"testing"

	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// rescued keeps a file that holds "ours", as a mount would, and returns its name.
func (sh *shell) rescued(r rescue.Record) string {
	sh.Helper()
	sh.write("spooled", "ours")
	r.Bucket = "data"
	name, err := rescue.Dir(".").Link("spooled", r.Object)
	sh.ok(err)
	sh.ok(rescue.Dir(".").Describe(name, r))
	sh.ok(os.Remove("spooled"))
	return name
}

func (sh *shell) stored(name, want string) {
	sh.Helper()
	if o := sh.bucket.Get(name); o == nil || string(o.Bytes()) != want {
		sh.Errorf("%s does not hold %q", name, want)
	}
}

func TestRescuedFilesAreListedRedirectedAndDropped(t *testing.T) {
	sh := newShell(t)
	redirected, unwanted := sh.rescued(rescue.Record{Object: "odd\x1b", Reason: "denied"}), sh.rescued(rescue.Record{Object: "unwanted"})
	sh.succeeds("rescue list $SIM", `^NAME +SIZE`, ` 4 B .* gs://data/odd\\x1b +denied$`)
	sh.succeeds("rescue list --json $SIM", `"object":"odd\\u001b"`)
	sh.succeeds("rescue upload $SIM --to=gs://data/elsewhere "+redirected, `stored as gs://data/elsewhere$`)
	sh.fails("rescue drop $SIM absent "+unwanted, `absent: no such rescued file`, unwanted+`: dropped$`)
	sh.succeeds("rescue list $SIM", `^no rescued files in `)
	sh.stored("elsewhere", "ours")
	if names := sh.bucket.Names(); !slices.Equal(names, []string{"elsewhere"}) {
		t.Errorf("the bucket holds %q", names)
	}
}

func TestRescueUploadsNothingDoubtfulUnasked(t *testing.T) {
	sh := newShell(t)
	sh.rescued(rescue.Record{Object: "plain"})
	contested, crashed := sh.rescued(rescue.Record{Object: "contested"}), sh.rescued(rescue.Record{Object: "crashed", Incomplete: true})
	sh.bucket.Put("contested", []byte("theirs"))
	sh.bucket.Allow(gcssim.MayGet | gcssim.MayList)
	sh.fails("rescue upload --all $SIM", `permission denied`)
	sh.bucket.Allow(gcssim.AllRights)

	sh.fails("rescue upload --all $SIM", `stored as gs://data/plain$`, `gs://data/contested.*--overwrite`, crashed+`: .*may be incomplete`)
	sh.stored("contested", "theirs")
	if sh.bucket.Get("crashed") != nil {
		t.Error("what a crash left was uploaded")
	}
	sh.succeeds("rescue upload --overwrite $SIM " + contested + " " + crashed)
	for _, name := range []string{"plain", "contested", "crashed"} {
		sh.stored(name, "ours")
	}
	sh.succeeds("rescue upload --all $SIM", `^no rescued files in `)
}
