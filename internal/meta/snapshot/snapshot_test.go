package snapshot

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

var quiet = slog.New(slog.DiscardHandler)

func inMemory(data []byte) File {
	return File{Name: "the-file", Size: int64(len(data)), ReadAt: func(_ context.Context, p []byte, off int64) error {
		copy(p, data[off:off+int64(len(p))])
		return nil
	}}
}

func must[T any](t testing.TB) func(T, error) T {
	return func(value T, err error) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func write(t testing.TB, prefix string, fill func(*Writer) error) []byte {
	t.Helper()
	var file bytes.Buffer
	w := NewWriter(&file, Info{Bucket: "data", Prefix: prefix})
	err := fill(w)
	if err != nil {
		t.Fatal(err)
	}
	must[Info](t)(w.Finish())
	return file.Bytes()
}

func take(t testing.TB, b bucket.Reader, prefix string) []byte {
	t.Helper()
	return write(t, prefix, func(w *Writer) error { return w.AddListed(t.Context(), b, func(Info) {}) })
}

func open(t testing.TB, data []byte) *Snapshot {
	t.Helper()
	return must[*Snapshot](t)(Open(t.Context(), inMemory(data)))
}

func objectsOf(ctx context.Context, s *Snapshot) (all []bucket.Object, err error) {
	err = s.Each(ctx, "", func(o *bucket.Object) error {
		all = append(all, *o)
		return nil
	})
	return all, err
}

// oddTree has names that sort around the slash, placeholders and metadata, over several blocks.
func oddTree(count int) *buckettest.Bucket {
	b, random := buckettest.New(), rand.New(rand.NewPCG(1, 2))
	for range count {
		name := "a"
		for range 1 + random.IntN(7) {
			name += []string{"a", "b", "/", "/", ".", "0", "é"}[random.IntN(7)]
		}
		var attrs bucket.Attrs
		if random.IntN(4) == 0 {
			attrs.Metadata = map[string]string{"key": name, "": ""}
		}
		b.StoreAttrs(name, []byte(name), attrs)
	}
	return b
}

func listAll(t *testing.T, b bucket.Reader, q bucket.Query) (lines []string) {
	for {
		page := must[*bucket.Page](t)(b.List(t.Context(), q))
		for _, o := range page.Objects {
			lines = append(lines, fmt.Sprint(o.Name, o.Version, o.Updated.UnixMicro(), o.Metadata))
		}
		lines, q.PageToken = append(lines, page.Prefixes...), page.NextToken
		if q.PageToken == "" {
			slices.Sort(lines)
			return lines
		}
	}
}

func TestViewAnswersAsTheBucketDid(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := oddTree(6000)
		s := open(t, take(t, b, ""))
		view := s.View(nil, quiet)
		if len(s.blocks) < 3 || s.Objects != int64(len(b.Names())) {
			t.Fatalf("%d objects in %d blocks", s.Objects, len(s.blocks))
		}
		for _, q := range []bucket.Query{
			{}, {Shallow: true}, {Prefix: "a/", Shallow: true}, {Prefix: "a/", Shallow: true, Limit: 7}, {Prefix: "aa/", Limit: 100},
			{Prefix: "a/", Shallow: true, From: "a/a/b", Before: "a/b0"}, {Prefix: "none/"},
		} {
			if got, want := listAll(t, view, q), listAll(t, b, q); !slices.Equal(got, want) {
				t.Errorf("%+v lists %d names, want %d", q, len(got), len(want))
			}
		}
		for _, name := range b.Names() {
			if got := must[*bucket.Object](t)(view.Stat(t.Context(), name)); got.Version != b.Object(name).Version {
				t.Fatalf("%q is %+v", name, got)
			}
			if _, err := view.Stat(t.Context(), name+"!"); !errors.Is(err, bucket.ErrNotFound) {
				t.Fatalf("%q: %v", name+"!", err)
			}
		}
		if _, err := view.Read(t.Context(), bucket.Range{Name: "a"}); !errors.Is(err, ErrOffline) {
			t.Errorf("an offline read gave %v", err)
		}
	})
}

func TestListingsWithoutChecksumsAreCompleted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := buckettest.New()
		b.ManagedKey = true
		b.Store("d/f", []byte("content"))
		b.Store("d/.cistern_tmp/0123456789abcdef", nil)
		b.Store("other", nil)
		all := must[[]bucket.Object](t)(objectsOf(t.Context(), open(t, take(t, b, "d/"))))
		if len(all) != 1 || !all[0].Holds(bucket.Content{Size: 7, CRC32C: checksum.Of([]byte("content"))}) {
			t.Errorf("the snapshot holds %+v", all)
		}
	})
}

func TestDiffAndIDFollowChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := buckettest.New()
		for _, name := range []string{"changed", "edited", "kept", "removed", "same-bytes"} {
			b.Store(name, []byte("old"))
		}
		older := open(t, take(t, b, ""))
		time.Sleep(time.Hour)
		if again := open(t, take(t, b, "")); again.ID != older.ID {
			t.Errorf("an unchanged tree has the IDs %s and %s", older.ID, again.ID)
		}
		b.Store("added", nil)
		b.Store("changed", []byte("new"))
		b.Edit("edited", func(a *bucket.Attrs) { a.Metadata = map[string]string{"k": "v"} })
		b.Remove("removed")
		b.Store("same-bytes", []byte("old"))
		b.Store("z", nil)
		newer := open(t, take(t, b, ""))
		var got []string
		err := Diff(t.Context(), older, newer, func(d Difference) error {
			got = append(got, fmt.Sprint(d.Path, " ", d.Old != nil, d.New != nil, d.SameContent()))
			return nil
		})
		want := []string{"added false true false", "changed true true false", "edited true true true", "removed true false false", "same-bytes true true true", "z false true false"}
		if err != nil || !slices.Equal(got, want) || newer.ID == older.ID {
			t.Errorf("got %q, %v", got, err)
		}
	})
}

func openAndVerify(ctx context.Context, data []byte) error {
	s, err := Open(ctx, inMemory(data))
	if err != nil {
		return err
	}
	return s.Verify(ctx)
}

func TestBadFilesAreRefusedByName(t *testing.T) {
	good := take(t, oddTree(40), "")
	refused := func(data []byte, wanted ...error) {
		t.Helper()
		err := openAndVerify(t.Context(), data)
		if !slices.ContainsFunc(wanted, func(want error) bool { return errors.Is(err, want) }) || !strings.Contains(err.Error(), "the-file") {
			t.Fatalf("got %v, want one of %v", err, wanted)
		}
	}
	for length := range good {
		refused(good[:length], ErrCut)
	}
	for at := headerBytes; at < len(good); at++ {
		flipped := slices.Clone(good)
		flipped[at] ^= 0x10
		refused(flipped, ErrDamaged, ErrCut)
	}
	refused([]byte("name,size\nsome,other file that is long enough"), ErrForeign)
	refused(slices.Concat([]byte(magic), []byte{version + 1, 0, 0, 0}, good[headerBytes:]), ErrNewer)
}

func TestReleasedFormatStillOpens(t *testing.T) {
	s := open(t, must[[]byte](t)(os.ReadFile("testdata/v1.snapshot")))
	got := must[[]bucket.Object](t)(objectsOf(t.Context(), s))
	if !reflect.DeepEqual(got, sampleObjects) || s.Bucket != "data" || s.Prefix != "set/" || s.Bytes != 5<<30+6 {
		t.Errorf("got %+v with %+v", s.Info, got)
	}
}

var sampleObjects = []bucket.Object{
	{Name: "set/", Version: bucket.Version{VersionID: 1790000000000001, ChecksumKind: bucket.CRC32C}, Updated: time.UnixMicro(1790000000001000).UTC()},
	{
		Name: "set/link", Version: bucket.Version{VersionID: 7, Size: 6, Checksum: 0xdeadbeef, ChecksumKind: bucket.CRC32C}, Updated: time.UnixMicro(1).UTC(),
		Attrs: bucket.Attrs{Metadata: map[string]string{"gcsfuse_symlink_target": "target"}},
	},
	{Name: "set/ünchecked", Version: bucket.Version{VersionID: 1790000000000000, Size: 5 << 30}, Updated: time.UnixMicro(1790000000000000).UTC()},
}

// FuzzOpen gives its inputs the checksums that they need, so that it gets past those.
func FuzzOpen(f *testing.F) {
	f.Add([]byte(`{"prefix":"set/"}`), appendRecord(appendRecord(nil, &sampleObjects[0], new(bucket.Object)), &sampleObjects[1], &sampleObjects[0]), "set/", []byte{})
	compressor := newCompressor()
	f.Fuzz(func(t *testing.T, info, block []byte, first string, moreIndex []byte) {
		packed := compressor.EncodeAll(block, nil)
		index := binary.AppendUvarint(appendText(appendText(nil, string(info)), first), uint64(len(packed)))
		index = compressor.EncodeAll(append(binary.LittleEndian.AppendUint32(index, checksum.Of(packed)), moreIndex...), nil)
		file := slices.Concat([]byte(magic), []byte{version, 0, 0, 0}, packed, index)
		file = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(file, uint64(headerBytes+len(packed))), checksum.Of(index))
		for _, data := range [][]byte{append(file, magic...), block} {
			s, err := Open(t.Context(), inMemory(data))
			if err != nil {
				continue
			}
			all, _ := objectsOf(t.Context(), s)
			for i, o := range all {
				if i > 0 && o.Name <= all[i-1].Name || !strings.HasPrefix(o.Name, s.Prefix) || o.Size < 0 || len(o.Name) > bucket.MaxNameBytes {
					t.Fatalf("accepted %+v", o)
				}
			}
		}
	})
}
