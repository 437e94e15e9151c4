package e2e

import (
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

type serverKey struct{}

// TestScripts runs the commands as they are typed. Each script has a bucket called data at $ENDPOINT,
// an empty directory mnt, and these commands:
//
//	put NAME BYTES   stores an object
//	requests N       checks that N requests have arrived since the last count; - accepts any number
func TestScripts(t *testing.T) {
	t.Parallel()
	needFUSE(t)
	server := func(ts *testscript.TestScript) *gcssim.Server { return ts.Value(serverKey{}).(*gcssim.Server) }
	testscript.Run(t, testscript.Params{
		Dir: "testdata/script", RequireExplicitExec: true, Setup: setUpScript,
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"put": func(ts *testscript.TestScript, _ bool, args []string) {
				server(ts).Bucket("data").PutSynthetic(args[0], value(strconv.ParseInt(args[1], 10, 64)))
			},
			"requests": func(ts *testscript.TestScript, _ bool, args []string) {
				if s := server(ts).Take(); args[0] != "-" && args[0] != strconv.Itoa(s.Requests()) {
					ts.Fatalf("got %v", s)
				}
			},
		},
	})
}

func setUpScript(env *testscript.Env) error {
	server, err := gcssim.Start()
	if err != nil {
		return err
	}
	env.Defer(server.Close)
	env.Defer(func() {
		for dir := range value(mounttable.Read()) {
			if strings.HasPrefix(dir, env.WorkDir+"/") {
				_ = mounttable.Unmount(dir, true)
			}
		}
	})
	server.Bucket("data")
	server.Bucket("status")
	env.Values[serverKey{}] = server
	env.Setenv("ENDPOINT", "--custom-endpoint="+server.Endpoint)
	env.Setenv("GCE_METADATA_HOST", server.Host)
	env.Setenv("GORACE", os.Getenv("GORACE"))
	env.Setenv("HOME", env.WorkDir)
	return os.Mkdir(env.WorkDir+"/mnt", 0o755)
}
