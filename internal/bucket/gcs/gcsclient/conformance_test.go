package gcsclient_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/fsouza/fake-gcs-server/fakestorage"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// conformance is what any Cloud Storage must do for the client. Running it against an emulator
// by other authors keeps the client and gcssim from sharing a mistake.
var conformance = map[string]func(*testing.T, gcs.API){
	"attributes":           testAttributes,
	"empty object":         testEmptyObject,
	"ranges":               testRanges,
	"gzip":                 testGzip,
	"replaced generation":  testReplacedGeneration,
	"put preconditions":    testPutPreconditions,
	"put checksum":         testPutChecksum,
	"odd names":            testOddNames,
	"shallow listing":      testShallowListing,
	"paging":               testPaging,
	"resumable":            testResumable,
	"resumable conflict":   testResumableConflict,
	"resumable checksum":   testResumableChecksum,
	"abort":                testAbort,
	"compose":              testCompose,
	"compose conditions":   testComposeConditions,
	"patch":                testPatch,
	"patch removal":        testPatchRemoval,
	"move":                 testMove,
	"delete":               testDelete,
	"change preconditions": testChangePreconditions,
	"bounded listing":      testBoundedListing,
	"class, time and key":  testClassTimeAndKey,
	"compose classes":      testComposeClasses,
	"metageneration":       testMetagenerationPrecondition,
	"patch headers":        testPatchHeaders,
}

// fakeLacks names the cases that do not apply to fake-gcs-server, and the feature that each needs. It has no folders either.
var fakeLacks = map[string]string{
	"abort":                "cancelling an upload",
	"compose conditions":   "preconditions on compose",
	"patch removal":        "deleting a metadata key",
	"move":                 "objects.move",
	"change preconditions": "preconditions on patch and delete",
	"class, time and key":  "customer-managed keys",
	"compose classes":      "the rule that sources share a class",
	"metageneration":       "metagenerations",
	"patch headers":        "clearing a header",
}

// gcssimBucket also makes every call name a billing project, since the bucket refuses any that does not.
func gcssimBucket(t *testing.T, hierarchical, grpc bool) gcs.API {
	s := startServer(t)
	create := s.Bucket
	if hierarchical {
		create = s.HierarchicalBucket
	}
	stored := create("data")
	stored.RequesterPays, stored.Descending = true, true
	b := newClient(t, gcsclient.Options{Endpoint: s.Endpoint, Anonymous: true, BillingProject: "payer", GRPC: grpc}).Bucket("data")
	layout, err := b.Layout(t.Context(), "")
	check(t, err)
	if layout != (gcs.Layout{Hierarchical: hierarchical}) {
		t.Fatalf("got layout %+v", layout)
	}
	return b
}

func memoryBucket(hierarchical bool) gcs.API {
	b := buckettest.New()
	b.Hierarchical = hierarchical
	return b
}

func fakeBucket(t *testing.T) gcs.API {
	var handler http.Handler
	url := serve(t, func(w http.ResponseWriter, r *http.Request) { handler.ServeHTTP(w, r) })
	s, err := fakestorage.NewServerWithOptions(fakestorage.Options{NoListener: true, ExternalURL: url, PublicHost: url[len("http://"):]})
	check(t, err)
	s.CreateBucketWithOpts(fakestorage.CreateBucketOpts{Name: "data"})
	handler = s.HTTPHandler()
	b := anonymous(t, url)
	_, err = b.Layout(t.Context(), "")
	check(t, err)
	return b
}

func TestConformance(t *testing.T) {
	for _, name := range slices.Sorted(maps.Keys(conformance)) {
		test := conformance[name]
		for protocol, grpc := range protocols {
			t.Run(protocol+"/flat/"+name, func(t *testing.T) { test(t, gcssimBucket(t, false, grpc)) })
			t.Run(protocol+"/hierarchical/"+name, func(t *testing.T) { test(t, gcssimBucket(t, true, grpc)) })
		}
		t.Run("memory/flat/"+name, func(t *testing.T) { test(t, memoryBucket(false)) })
		t.Run("memory/hierarchical/"+name, func(t *testing.T) { test(t, memoryBucket(true)) })
		if fakeLacks[name] == "" {
			t.Run("fake-gcs-server/"+name, func(t *testing.T) { test(t, fakeBucket(t)) })
		}
	}
}

func TestMoveFailsPlainlyWhereUnknown(t *testing.T) {
	b := fakeBucket(t)
	o := put(t, b, "a", []byte("x"))
	_, err := b.Move(t.Context(), bucket.Move{Name: o.Name, Version: o.Version, To: "b"})
	wantErr(t, err, bucket.ErrInvalid)
	wantContent(t, b, o, []byte("x"))
}

func testAttributes(t *testing.T, b gcs.API) {
	data, attrs := random(1000), bucket.Attrs{
		ContentType: "text/plain", ContentEncoding: "identity", ContentLanguage: "en", ContentDisposition: "inline",
		CacheControl: "no-store", StorageClass: "STANDARD", Metadata: map[string]string{"colour": "blue"},
		ACL: []bucket.Grant{{Entity: "projectOwner-test-project", Role: "OWNER"}},
	}
	written, err := tryPut(t, b, bucket.Target{Name: "f", Attrs: attrs}, data)
	check(t, err)
	written.ACL = attrs.ACL // only Stat must show it
	o, err := b.Stat(t.Context(), "f")
	check(t, err)
	if !reflect.DeepEqual(o, written) || !reflect.DeepEqual(o.Attrs, attrs) {
		t.Errorf("wrote %+v with %+v, found %+v", written, attrs, o)
	}
	if o.Size != 1000 || !o.HasCRC32C() || o.Checksum != content(data).CRC32C || o.AttrsID != 1 || time.Since(o.Updated) > time.Hour {
		t.Errorf("found %+v", o)
	}
	page, err := b.List(t.Context(), bucket.Query{})
	check(t, err)
	o.Attrs = bucket.Attrs{Metadata: attrs.Metadata}
	if !reflect.DeepEqual(page.Objects, []bucket.Object{*o}) {
		t.Errorf("listed %+v, want %+v", page.Objects, o)
	}
}

func testEmptyObject(t *testing.T, b gcs.API) {
	if o := put(t, b, "f", nil); o.Size != 0 || !o.HasCRC32C() || o.VersionID == 0 {
		t.Errorf("got %+v", o)
	}
}

func testRanges(t *testing.T, b gcs.API) {
	data := random(100_000)
	o := put(t, b, "f", data)
	for _, r := range [][2]int64{{0, 100_000}, {0, 1}, {99_999, 1}, {4096, 50_000}} {
		got, err := tryRead(t, b, bucket.Range{Name: "f", VersionID: o.VersionID, Offset: r[0], Length: r[1]})
		check(t, err)
		wantBytes(t, got, data[r[0]:r[0]+r[1]])
	}
	for _, offset := range []int64{99_999, 100_001} {
		_, err := tryRead(t, b, bucket.Range{Name: "f", VersionID: o.VersionID, Offset: offset, Length: 2})
		wantErr(t, err, bucket.ErrInvalid)
	}
}

func testGzip(t *testing.T, b gcs.API) {
	var packed bytes.Buffer
	z := gzip.NewWriter(&packed)
	_, err := z.Write(bytes.Repeat([]byte("text "), 1000))
	check(t, err)
	check(t, z.Close())
	o, err := tryPut(t, b, bucket.Target{Name: "f", Attrs: bucket.Attrs{ContentEncoding: "gzip"}}, packed.Bytes())
	check(t, err)
	wantContent(t, b, o, packed.Bytes())
	got, err := tryRead(t, b, bucket.Range{Name: "f", VersionID: o.VersionID, Offset: 5, Length: 10})
	check(t, err)
	wantBytes(t, got, packed.Bytes()[5:15])
}

func testReplacedGeneration(t *testing.T, b gcs.API) {
	old := put(t, b, "f", []byte("old"))
	o, err := tryPut(t, b, bucket.Target{Name: "f", IfVersion: old.VersionID}, []byte("new"))
	check(t, err)
	wantContent(t, b, o, []byte("new"))
	_, err = tryRead(t, b, bucket.Range{Name: "f", VersionID: old.VersionID, Length: 3})
	wantErr(t, err, bucket.ErrNotFound)
}

func testPutPreconditions(t *testing.T, b gcs.API) {
	o := put(t, b, "f", []byte("old"))
	for _, generation := range []int64{0, int64(o.VersionID + 1)} {
		_, err := tryPut(t, b, bucket.Target{Name: "f", IfVersion: bucket.VersionID(generation)}, []byte("new"))
		wantErr(t, err, bucket.ErrPrecondition)
	}
	wantContent(t, b, o, []byte("old"))
}

func testPutChecksum(t *testing.T, b gcs.API) {
	_, err := b.Put(t.Context(), bucket.Target{Name: "f"}, bytes.NewReader([]byte("bad")), content([]byte("fit")))
	wantErr(t, err, bucket.ErrChecksum)
	_, err = b.Stat(t.Context(), "f")
	wantErr(t, err, bucket.ErrNotFound)
}

var oddNames = []string{"100%", "%2F", "a#b", "a?b=c&d", "a b+c", "...", "a/../b", "a/./b", "a//b", "é/日本語", "a;b,c", "{x}", `q"\`}

func testOddNames(t *testing.T, b gcs.API) {
	for _, name := range oddNames {
		put(t, b, name, []byte(name))
	}
	if got, _ := listAll(t, b, bucket.Query{}); !slices.Equal(got, slices.Sorted(slices.Values(oddNames))) {
		t.Errorf("listed %q", got)
	}
	for _, name := range oddNames {
		if got, _ := listAll(t, b, bucket.Query{Prefix: name}); !slices.Equal(got, []string{name}) {
			t.Errorf("listed %q under %q", got, name)
		}
		o, err := b.Stat(t.Context(), name)
		check(t, err)
		wantContent(t, b, o, []byte(name))
		check(t, b.Delete(t.Context(), o.Ref()))
	}
}

func listAll(t *testing.T, b gcs.API, q bucket.Query) (names, prefixes []string) {
	t.Helper()
	for {
		page, err := b.List(t.Context(), q)
		check(t, err)
		if q.Limit > 0 && len(page.Objects) > q.Limit {
			t.Errorf("got %d objects in a page of %d", len(page.Objects), q.Limit)
		}
		for _, o := range page.Objects {
			names = append(names, o.Name)
		}
		prefixes = append(prefixes, page.Prefixes...)
		if q.PageToken = page.NextToken; q.PageToken == "" {
			return names, prefixes
		}
	}
}

func testShallowListing(t *testing.T, b gcs.API) {
	for _, name := range []string{"d/z", "d/a", "d/implicit/x", "d/marked/", "d/marked/x", "d.txt", "e"} {
		put(t, b, name, nil)
	}
	names, prefixes := listAll(t, b, bucket.Query{Prefix: "d/", Shallow: true})
	if !slices.Equal(names, []string{"d/a", "d/marked/", "d/z"}) || !slices.Equal(prefixes, []string{"d/implicit/", "d/marked/"}) {
		t.Errorf("got objects %q and prefixes %q", names, prefixes)
	}
}

func testPaging(t *testing.T, b gcs.API) {
	var want []string
	for i := range 7 {
		want = append(want, put(t, b, fmt.Sprintf("d/%d/f", i), nil).Name)
	}
	if got, _ := listAll(t, b, bucket.Query{Prefix: "d/", Limit: 3}); !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func testBoundedListing(t *testing.T, b gcs.API) {
	for _, name := range []string{"d/a", "d/b", "d/c/x", "d/d", "d/e", "d/f/x"} {
		put(t, b, name, nil)
	}
	names, prefixes := listAll(t, b, bucket.Query{Prefix: "d/", Shallow: true, From: "d/b", Before: "d/e"})
	if !slices.Equal(names, []string{"d/b", "d/d"}) || !slices.Equal(prefixes, []string{"d/c/"}) {
		t.Errorf("got objects %q and prefixes %q", names, prefixes)
	}
	if got, _ := listAll(t, b, bucket.Query{From: "d/b", Before: "d/e", Limit: 1}); !slices.Equal(got, []string{"d/b", "d/c/x", "d/d"}) {
		t.Errorf("got %q", got)
	}
}

func TestListingAsksForFullPages(t *testing.T) {
	s, memory := startServer(t), buckettest.New()
	for i := range bucket.MaxPage + 1 {
		s.Bucket("data").Put(fmt.Sprint(i), nil)
		memory.Store(fmt.Sprint(i), nil)
	}
	for _, b := range []gcs.API{anonymous(t, s.Endpoint), memory} {
		page, err := b.List(t.Context(), bucket.Query{})
		check(t, err)
		if len(page.Objects) != bucket.MaxPage || page.NextToken == "" {
			t.Errorf("got %d objects and the token %q", len(page.Objects), page.NextToken)
		}
	}
}
