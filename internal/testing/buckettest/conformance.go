package buckettest

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Conform checks that a store keeps the promises of bucket.Bucket. open returns an empty bucket, with the same
// capabilities each time. The cases for a capability run only if the store states it.
func Conform(t *testing.T, open func(*testing.T) bucket.Bucket) {
	t.Helper()
	can := open(t).Capabilities()
	for _, c := range []struct {
		name    string
		applies bool
		run     func(suite)
	}{
		{"attributes", true, suite.attributes},
		{"ranges", true, suite.ranges},
		{"replacement", true, suite.replacement},
		{"odd names", true, suite.oddNames},
		{"listing", true, suite.listing},
		{"upload in steps", true, suite.uploadInSteps},
		{"upload that loses a race", true, suite.uploadLosesRace},
		{"upload of the wrong content", true, suite.uploadOfWrongContent},
		{"abandoned upload", true, suite.abandonedUpload},
		{"guarded attributes", true, suite.guardedAttrs},
		{"patch", true, suite.patch},
		{"copy", true, suite.copy},
		{"move", true, suite.move},
		{"delete", true, suite.delete},
		{"check of the right to create", true, suite.checkCreate},
		{"temporary objects", true, suite.temps},
		{"upload on a base", can.Copy, suite.uploadOnBase},
		{"append", can.Append, suite.append},
		{"folders", can.Folders, suite.folders},
	} {
		if c.applies {
			t.Run(c.name, func(t *testing.T) { c.run(suite{t, open(t)}) })
		}
	}
}

// suite is one case's test and bucket.
type suite struct {
	*testing.T
	b bucket.Bucket
}

func (s suite) check(err error) {
	s.Helper()
	s.wantErr(err, nil)
}

func (s suite) wantErr(err, want error) {
	s.Helper()
	if !errors.Is(err, want) {
		s.Fatalf("got the error %v, want %v", err, want)
	}
}

func errOf[T any](_ T, err error) error { return err }

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func (s suite) write(t bucket.Target, data []byte) (*bucket.Object, error) {
	return bucket.Put(s.Context(), s.b, t, bytes.NewReader(data), contentOf(data))
}

func (s suite) put(name, text string) *bucket.Object {
	s.Helper()
	o, err := s.write(bucket.Target{Name: name}, []byte(text))
	s.check(err)
	return o
}

func (s suite) stat(name string) *bucket.Object {
	s.Helper()
	o, err := s.b.Stat(s.Context(), name)
	s.check(err)
	return o
}

func (s suite) read(o *bucket.Object, offset, length int64) ([]byte, error) {
	body, err := s.b.Read(s.Context(), bucket.Range{Name: o.Name, VersionID: o.VersionID, Offset: offset, Length: length})
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

// wantLive checks that o is the live version of its name, and has the content want.
func (s suite) wantLive(o *bucket.Object, want []byte) {
	s.Helper()
	live := s.stat(o.Name)
	if o.VersionID == 0 || live.VersionID != o.VersionID || o.Size != int64(len(want)) || !live.MayMatch(o.Version) {
		s.Fatalf("found %+v, want %+v with %d bytes", live, o, len(want))
	}
	if live.HasCRC32C() && !live.Holds(contentOf(want)) {
		s.Fatalf("%+v has the wrong checksum", live)
	}
	if len(want) == 0 {
		return
	}
	got, err := s.read(o, 0, o.Size)
	s.check(err)
	if !bytes.Equal(got, want) {
		s.Fatalf("%q has the wrong content", o.Name)
	}
}

func (s suite) list(q bucket.Query) (names, prefixes []string) {
	s.Helper()
	for {
		page, err := s.b.List(s.Context(), q)
		s.check(err)
		if q.Limit > 0 && len(page.Objects) > q.Limit {
			s.Errorf("got %d objects in a page of %d", len(page.Objects), q.Limit)
		}
		for _, o := range page.Objects {
			names = append(names, o.Name)
		}
		prefixes = append(prefixes, page.Prefixes...)
		if page.NextToken == "" {
			return names, prefixes
		}
		q.PageToken = page.NextToken
	}
}

func (s suite) wantListed(q bucket.Query, wantNames, wantPrefixes []string) {
	s.Helper()
	names, prefixes := s.list(q)
	if !slices.Equal(names, wantNames) || !slices.Equal(prefixes, wantPrefixes) {
		s.Fatalf("%+v listed %q and %q, want %q and %q", q, names, prefixes, wantNames, wantPrefixes)
	}
}

// wantOnly checks the names of all objects, so it also finds temporary ones that are left.
func (s suite) wantOnly(names ...string) {
	s.Helper()
	s.wantListed(bucket.Query{}, slices.Sorted(slices.Values(names)), nil)
}
