package content

import (
	"bytes"
	"errors"
	"log/slog"
	"math"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/rights"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// serve returns an object of size bytes, as the bucket holds it and as a store with a disk cache reads it.
func serve(t *testing.T, size int64, failDisk func(call string) error) (*gcssim.Server, *gcssim.Object, *Object) {
	t.Helper()
	server, err := gcssim.Start()
	check(t, err)
	t.Cleanup(server.Close)
	client, err := gcsclient.NewClient(t.Context(), gcsclient.Options{Endpoint: server.Endpoint, Anonymous: true})
	check(t, err)
	t.Cleanup(client.Close)
	log := slog.New(slog.DiscardHandler)
	disk, err := diskcache.Open(diskcache.Options{Dir: t.TempDir(), Limit: math.MaxInt64, Log: log, Fail: failDisk})
	check(t, err)
	t.Cleanup(disk.Close)
	store, err := NewStore(Options{Disk: disk, Memory: 16 << 20, MaxDownloads: 8, DownloadsPerFile: 4, MaxRequest: 4 << 20, Metrics: metrics.New(), Log: log})
	check(t, err)
	t.Cleanup(store.Close)

	stored := server.Bucket("data").PutSynthetic("f", size)
	source := store.Bucket(server.Endpoint, "data", client.Bucket("data"), Access{Identity: "reader", Proofs: rights.New(t.Context(), rights.Options{Bucket: client.Bucket("data"), TTL: time.Hour})})
	o, err := source.Stat(t.Context(), "f")
	check(t, err)
	return server, stored, source.Object("f", o.Version)
}

func TestCachedReadAllocatesNothing(t *testing.T) {
	_, stored, o := serve(t, 8<<20, nil)
	check(t, o.Load(t.Context(), func(int64) {}))
	const off = 100_000
	buf, r := make([]byte, 1<<20), new(Result)
	// The best read counts, since under the race detector a sync.Pool drops items at random.
	allocations := math.Inf(1)
	for range 50 {
		allocations = min(allocations, testing.AllocsPerRun(1, func() {
			check(t, o.Read(t.Context(), buf, off, r))
			r.Release()
		}))
	}
	check(t, o.ReadAt(t.Context(), buf, off))
	direct := !o.disk().InMemory() // tmpfs refuses RWF_NOWAIT, so its reads take a goroutine
	if right := bytes.Equal(buf, stored.Bytes()[off:][:len(buf)]); direct && allocations > 0 || !right {
		t.Errorf("%v allocations for each read; right bytes: %v", allocations, right)
	}
}

func TestStalledDiskDoesNotStopReadsAndIsFilledLater(t *testing.T) {
	resume := make(chan struct{})
	_, stored, o := serve(t, 24<<20, func(call string) error {
		if call == "write" {
			<-resume
		}
		return nil
	})
	got := make([]byte, o.Size)
	err := o.ReadAt(t.Context(), got, 0)
	close(resume)
	check(t, err)
	if !bytes.Equal(got, stored.Bytes()) {
		t.Error("wrong bytes were read past the disk")
	}
	check(t, o.Load(t.Context(), func(int64) {}))
	if o.Cached() != o.Size {
		t.Errorf("%d of %d bytes are cached", o.Cached(), o.Size)
	}
}

func TestSealedFileKeepsNoBlocksInMemory(t *testing.T) {
	_, _, o := serve(t, 4<<20, nil)
	check(t, o.ReadAt(t.Context(), make([]byte, 1<<20), 0))
	check(t, o.Load(t.Context(), func(int64) {}))
	if held := o.Bucket.store.Stats().BufferBytes; held > 0 {
		t.Errorf("%d bytes are held", held)
	}
}

func awaitWrites(t *testing.T, f *file) {
	t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	check(t, f.await(t.Context(), f.settled))
}

func TestBlocksAroundASkippedOneAreStoredInTheirOwnPlaces(t *testing.T) {
	_, stored, o := serve(t, 2<<20, nil)
	store, resume := o.Bucket.store, make(chan struct{})
	for range maxWriters {
		store.behind.jobs <- func() { <-resume }
	}
	r := &request{file: store.open(o)}
	claim, err := r.entry.Load().Claim(0, 3)
	check(t, err)
	claim.Release(1, 1)
	for _, index := range []int64{0, 2} {
		var buf [1]buffer
		check(t, store.pool.get(t.Context(), buf[:], nil))
		copy(buf[0][:], stored.Range(index*blockSize, blockSize))
		r.batch = r.writer.storeBlock(r.batch, claim, &block{index: index, data: buf[0][:], refs: 1}, checksum.Of(buf[0][:]))
	}
	close(resume)
	awaitWrites(t, r.file)
	got := make([]byte, 3*blockSize)
	check(t, o.ReadAt(t.Context(), got, 0))
	if !bytes.Equal(got, stored.Range(0, 3*blockSize)) {
		t.Error("a block was stored in another's place")
	}
}

func TestCachedBlocksAreServedRightAfterOthersFail(t *testing.T) {
	server, stored, o := serve(t, 8<<20, nil)
	got := make([]byte, blockSize)
	check(t, o.ReadAt(t.Context(), got, 1<<20))
	awaitWrites(t, o.Bucket.store.open(o))
	server.SetFaults(func(gcssim.Request) gcssim.Fault { return gcssim.Unavailable })
	err := o.ReadAt(t.Context(), got, 4<<20)
	if !errors.Is(err, bucket.ErrUnavailable) {
		t.Fatalf("got %v in an outage", err)
	}
	check(t, o.ReadAt(t.Context(), got, 1<<20))
	if !bytes.Equal(got, stored.Range(1<<20, blockSize)) {
		t.Error("wrong bytes")
	}
}

func TestStrayRereadDoesNotFetchANeighboursPartAgain(t *testing.T) {
	server, _, o := serve(t, 8<<20, nil)
	o.cacheable = false
	half := make([]byte, o.Size/2)
	check(t, o.ReadAt(t.Context(), half, o.Size/2))
	check(t, o.ReadAt(t.Context(), half, 0))
	check(t, o.ReadAt(t.Context(), half[:blockSize], o.Size/2))
	s := server.Settle()
	if s.Downloaded != o.Size+blockSize {
		t.Errorf("one block more than the file cost %v", s)
	}
}
