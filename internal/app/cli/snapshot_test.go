package cli

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func TestSnapshotsAreSavedListedAndCompared(t *testing.T) {
	sh := newShell(t)
	for _, name := range []string{"d/f0", "d/f1", "d/f10"} {
		sh.bucket.Put(name, []byte("0123456789"))
	}
	sh.server.Bucket("lists")
	sh.succeeds("snapshot create $SIM gs://data gs://lists/old", `^saved 3 objects \(30 B\) as gs://lists/old`)
	sh.bucket.Delete("d/f0")
	sh.bucket.PutSynthetic("d/f1", 11)
	sh.bucket.Put("d/f10", []byte("0123456789"))
	sh.bucket.Put("d/\x1b[2J", nil)
	sh.succeeds("snapshot create $SIM gs://data new")

	sh.succeeds("snapshot diff $SIM gs://lists/old new", `\A\+ d/\\x1b\[2J\n- d/f0\nM d/f1\n= d/f10\n\z`)
	sh.succeeds("snapshot diff --json $SIM gs://lists/old new", `^{"change":"removed","path":"d/f0","old":{"name":"d/f0","size":10,"generation":\d+,"crc32c"`)
	sh.succeeds("snapshot info $SIM new", `^Tree +gs://data/$`, `^Holds +3 objects, 21 B$`)
	sh.succeeds("snapshot info --json $SIM new", `"bucket":"data"`, `"objects":3`)
	sh.succeeds("snapshot ls --json $SIM new d/f1", `\A{"name":"d/f1","size":11,.*\n\z`)
	sh.fails("snapshot ls $SIM new d/f", `the snapshot has no "d/f"`)
}

func TestSnapshotOfAnInventoryEqualsThatOfAListing(t *testing.T) {
	sh := newShell(t)
	reports := sh.server.Bucket("reports")
	for shard, name := range []string{"d/b", "d/a"} {
		o := sh.bucket.PutSynthetic(name, 10)
		sum := base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, o.CRC32C))
		report := fmt.Sprintf("name,size,generation,crc32c,updated\r\n%s,%d,%d,%s,%s\r\n", o.Name, o.Size, o.Generation, sum, o.Updated.Format(time.RFC3339Nano))
		reports.Put(fmt.Sprint("r/shard", shard, ".csv"), []byte(report))
	}
	reports.Put("r/manifest.json", []byte(`{"report_shards_file_names": ["shard0.csv", "shard1.csv"]}`))
	sh.succeeds("snapshot create $SIM --from-inventory=gs://reports/r/manifest.json gs://data reported", `^saved 2 objects`)
	if sent := sh.server.Settle(); sent.Lists > 0 {
		t.Errorf("the bucket was listed: %v", sent)
	}
	sh.succeeds("snapshot create $SIM gs://data listed")
	sh.succeeds("snapshot diff $SIM listed reported", `\A\z`)
}

func TestFailedSnapshotLeavesTheEarlierOne(t *testing.T) {
	sh := newShell(t)
	sh.bucket.Put("d/f", nil)
	sh.succeeds("snapshot create $SIM gs://data/d v1")
	good, err := os.ReadFile("v1")
	sh.ok(err)
	sh.fails("snapshot create $SIM gs://data/typo v1", `no object under gs://data/typo/`)
	sh.fails("snapshot create $SIM gs://absent v1", `"absent" does not exist`)
	sh.fails("snapshot create $SIM gs://data .", `not a regular file`)
	sh.bucket.Allow(gcssim.MayGet)
	sh.fails("snapshot create $SIM gs://data v1", `permission`)
	now, err := os.ReadFile("v1")
	sh.ok(err)
	if left, _ := os.ReadDir("."); !bytes.Equal(now, good) || len(left) != 1 {
		t.Errorf("the snapshot has changed, or %v is left", left)
	}

	good[20] ^= 1
	sh.write("bad", string(good))
	sh.fails("snapshot info $SIM bad", `damaged`)
}
