package e2e

import (
	"os"
	"slices"
	"testing"

	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

// In each script $1 is a local tree and $2 the mount. The check runs on a second mount.
var tools = map[string]struct{ work, check string }{
	"cp":  {`cp -a "$1" "$2/t"`, sameTree},
	"tar": {`mkdir "$2/t"; tar -C "$1" -c . | tar -C "$2/t" -x`, sameTree},
	"rsync": {
		`rsync -a "$1/" "$2/t"; test -z "$(rsync -ai "$1/" "$2/t" | grep '^[>c]')"`,
		sameTree + `; test -z "$(rsync -ai "$1/" "$2/t" | grep '^[>c]')"`,
	},
	"git": {
		`cd "$1"; git init -q; git add .; git commit -qm one; git clone -q --template= . "$2/t"; cd "$2/t"; echo x >new; git add new; git commit -qm two; git gc -q`,
		`cd "$2/t"; git fsck --strict; test "$(git rev-list --count HEAD)" = 2; diff -r -x .git -x new -x empty "$1" .`,
	},
	"sqlite3": {
		`for mode in delete wal; do sqlite3 "$2/$mode.db" "pragma journal_mode=$mode; create table t(n, b);
			with recursive c(n) as (select 1 union all select n+1 from c where n<600) insert into t select n, randomblob(300) from c;
			delete from t where n%2=0; vacuum;"; done`,
		`for mode in delete wal; do test "$(sqlite3 "$2/$mode.db" 'pragma integrity_check; select sum(n) from t' | xargs)" = "ok 90000"; done`,
	},
	"zip": {`cd "$1"; zip -qry -n large "$2/a.zip" .`, `unzip -q "$2/a.zip" -d "$1.out"; diff -r "$1" "$1.out"`},
	"sed": {`cp "$1/text" "$2/t"; for i in 1 2 3; do sed -i 's/$/+/' "$2/t"; done`, `test "$(ls -A "$2")" = t; test "$(cat "$2/t")" = "text+++"`},
	"rm":  {`cp -a "$1" "$2/t"; rm -r "$2/t"`, `test -z "$(ls -A "$2")"`},
}

const sameTree = `diff -r --no-dereference "$1" "$2/t"; test "$(stat -c %y "$1/a/b/large")" = "$(stat -c %y "$2/t/a/b/large")"`

// streamers are the tools whose large file is large enough to be streamed. The first writes in order,
// the second renames the file afterwards, and the third seeks back in it.
var streamers = []string{"cp", "rsync", "zip"}

func TestTools(t *testing.T) {
	t.Parallel()
	for name, tool := range tools {
		t.Run(name, func(t *testing.T) {
			needTools(t, name)
			size := mib + 1
			if slices.Contains(streamers, name) {
				size = 9 * mib
			}
			run := func(w *world, flags string) {
				const isolated = `export HOME="$1" GIT_AUTHOR_NAME=test GIT_COMMITTER_NAME=test EMAIL=test@example.invalid; `
				local := w.path("tree")
				must(os.MkdirAll(local+"/a/b", 0o755))
				must(os.WriteFile(local+"/a/b/large", noise(1, size), 0o644))
				w.shell(`cd "$1"; mkdir empty; echo text >text; : >nothing; ln -s text link; for i in 1 2 3; do seq $i 999 >"a/f $i"; done
					touch -d '2020-02-02 02:02:02' a/b/large`, local)
				first := w.mount(w.cached, flags)
				w.shell(isolated+tool.work, local, first.Dir)
				first.flush()
				w.shell(isolated+tool.check, local, w.mount(w.exactListings()).Dir)
			}
			inBothLayouts(t, func(w *world) { run(w, "") })
			t.Run("s3", func(t *testing.T) { run(makeS3World(t, s3test.Disguise{}), "") })
			t.Run("s3 with write-back", func(t *testing.T) { run(makeS3World(t, s3test.Disguise{}), writeBack) })
			t.Run("write-back", func(t *testing.T) { run(makeWorld(t, false), writeBack) })
		})
	}
}
