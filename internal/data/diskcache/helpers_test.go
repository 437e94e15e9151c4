package diskcache

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
)

const (
	roomy = 256 << 20
	// largeSize is just too much for a small entry, and ends in a short block.
	largeSize   = SmallSize + 1000
	largeBlocks = largeSize/BlockSize + 1
)

// item is some content with its key.
type item struct {
	Key
	data []byte
}

func newItem(identity string, size int) item {
	data := make([]byte, size)
	key := sha256.Sum256([]byte(identity))
	noise, _ := aes.NewCipher(key[:]) // in assembly, which the race detector does not slow
	cipher.NewCTR(noise, make([]byte, aes.BlockSize)).XORKeyStream(data, data)
	return item{NewKey(identity, int64(size), checksum.Of(data), ByStoreSum), data}
}

// withoutChecksum returns it as a store that gives no CRC32C would.
func (it item) withoutChecksum() item {
	it.crc, it.check = 0, ByOwnSum
	return it
}

// segmented returns it as an appendable object, which is stored in segments.
func (it item) segmented() item {
	it.crc, it.check = 0, ByBlock
	return it
}

// inFirstShard spares a small limit the cost of many directories.
func (it item) inFirstShard() item {
	it.id[0] = 0
	return it
}

func (it item) blocks() int64 { return it.name(whole).blocks() }

func (it item) block(i int64) []byte { return it.data[i*BlockSize : min((i+1)*BlockSize, it.size)] }

// start stands for one process, after its first scan. It has no background work, so that the test
// decides what happens when.
func start(tb testing.TB, opts Options) *Cache {
	tb.Helper()
	c, err := attach(opts)
	check(tb, err)
	tb.Cleanup(c.Close)
	c.sweep()
	return c
}

// smallDisk returns a directory on a tmpfs of its own.
func smallDisk(tb testing.TB, size int) string {
	dir := tb.TempDir()
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", size)); err != nil {
		tb.Skip("a small disk needs the right to mount:", err)
	}
	tb.Cleanup(func() { check(tb, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func startRoomy(tb testing.TB) *Cache { return start(tb, Options{Dir: tb.TempDir(), Limit: roomy}) }

// beside starts another process on c's directory.
func beside(tb testing.TB, c *Cache) *Cache {
	return start(tb, Options{Dir: c.opts.Dir, Limit: c.opts.Limit, Epoch: c.opts.Epoch})
}

func restart(tb testing.TB, c *Cache) *Cache {
	c.Close()
	return beside(tb, c)
}

func (c *Cache) root() string { return privatedir.Path(c.opts.Dir, formatDir) }

func (c *Cache) path(n name) string { return filepath.Join(c.root(), n.shard(), n.String()) }

// storeBlocks writes those blocks from first to end that are missing.
func storeBlocks(o *Object, it item, first, end int64) error {
	for first < end {
		claim, err := o.Claim(first, end-first)
		if err != nil {
			return err
		}
		if claim == nil {
			first++
			continue
		}
		for last := first + claim.Count; first < last; first++ {
			err = errors.Join(err, claim.Write(first, [][]byte{it.block(first)}, []uint32{checksum.Of(it.block(first))}))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// store caches all of it, as a download does.
func store(c *Cache, it item) error {
	if it.Small() {
		claim, err := c.ClaimSmall(it.Key, make([]byte, it.size))
		if claim == nil {
			return err
		}
		return claim.Write(it.data)
	}
	o := c.Object(it.Key)
	if err := storeBlocks(o, it, 0, it.blocks()); err != nil || !o.Sealable() {
		return err
	}
	return o.Seal(nil)
}

// hits returns how many blocks of it are served, and fails the test for a wrong byte.
func hits(tb testing.TB, c *Cache, it item) (count int64) {
	tb.Helper()
	if !it.Small() {
		return hitsIn(tb, c.Object(it.Key), it)
	}
	got := make([]byte, it.size)
	if !c.ReadSmall(it.Key, got) {
		return 0
	}
	if !bytes.Equal(got, it.data) {
		tb.Error("a small entry was served with wrong bytes")
	}
	return it.blocks()
}

func hitsIn(tb testing.TB, o *Object, it item) (count int64) {
	tb.Helper()
	buffer := make([]byte, BlockSize)
	for i := range it.blocks() {
		if got := buffer[:len(it.block(i))]; o.ReadAt(got, i*BlockSize) {
			if count++; !bytes.Equal(got, it.block(i)) {
				tb.Errorf("block %d was served with wrong bytes", i)
			}
		}
	}
	return count
}

func wantHits(tb testing.TB, c *Cache, it item, want int64) {
	tb.Helper()
	if got := hits(tb, c, it); got != want {
		tb.Fatalf("%d blocks of %d are served, want %d", got, it.blocks(), want)
	}
}

func wantCached(tb testing.TB, c *Cache, items ...item) {
	tb.Helper()
	for _, it := range items {
		wantHits(tb, c, it, it.blocks())
	}
}

func mustStore(tb testing.TB, c *Cache, items ...item) {
	tb.Helper()
	for _, it := range items {
		check(tb, store(c, it))
	}
}

// onDisk counts as du does, and returns the entries' paths.
func onDisk(tb testing.TB, c *Cache) (allocated int64, entries []string) {
	tb.Helper()
	check(tb, filepath.WalkDir(filepath.Dir(c.root()), func(path string, d fs.DirEntry, err error) error {
		var st unix.Stat_t
		if err := errors.Join(err, unix.Lstat(path, &st)); err != nil {
			return err
		}
		if allocated += st.Blocks * 512; !d.IsDir() && d.Name() != ledgerName {
			entries = append(entries, path)
		}
		return nil
	}))
	return allocated, entries
}

// wantBalanced compares the ledger with the disk. They differ by the allowance for directories.
func wantBalanced(tb testing.TB, c *Cache) {
	tb.Helper()
	allocated, entries := onDisk(tb, c)
	allowance := int64(len(entries)) * entryOverhead
	var st unix.Stat_t
	if check(tb, unix.Stat(c.root(), &st)); st.Blocks == 0 { // a tmpfs's directories take no blocks
		allowance += (shards + 2) * c.home.Load().unit
	}
	if used := c.Stats().Used; used < allocated || used > allocated+allowance {
		tb.Fatalf("the ledger counts %d bytes, and %d entries take %d", used, len(entries), allocated)
	}
}

func flipByte(tb testing.TB, path string, off int64) {
	tb.Helper()
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	check(tb, err)
	var b [1]byte
	_, readErr := file.ReadAt(b[:], off)
	_, writeErr := file.WriteAt([]byte{b[0] ^ 0x40}, off)
	check(tb, errors.Join(readErr, writeErr, file.Close()))
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func wantErr(tb testing.TB, err, want error) {
	tb.Helper()
	if !errors.Is(err, want) {
		tb.Fatalf("got error %v, want %v", err, want)
	}
}

func wantEqual[T comparable](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if got != want {
		tb.Fatalf("%s: got %+v, want %+v", what, got, want)
	}
}
