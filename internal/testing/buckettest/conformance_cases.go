package buckettest

import (
	"bytes"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

func (s suite) attributes() {
	attrs := bucket.Attrs{ContentType: "text/plain", CacheControl: "no-store", Metadata: map[string]string{"colour": "blue"}}
	written, err := s.write(bucket.Target{Name: "f", Attrs: attrs}, []byte("text"))
	s.check(err)
	s.wantLive(written, []byte("text"))
	o := s.stat("f")
	if o.ContentType != attrs.ContentType || o.CacheControl != attrs.CacheControl || !maps.Equal(o.Metadata, attrs.Metadata) || time.Since(o.Updated) > time.Hour {
		s.Errorf("found %+v", o)
	}
	page, err := s.b.List(s.Context(), bucket.Query{})
	s.check(err)
	if len(page.Objects) != 1 || page.Objects[0].Merge(o.Version) != o.Version || !s.b.Capabilities().SparseListings && !maps.Equal(page.Objects[0].Metadata, attrs.Metadata) {
		s.Errorf("listed %+v, want %+v", page.Objects, o)
	}
	s.wantLive(s.put("empty", ""), nil)
	s.wantErr(errOf(s.b.Stat(s.Context(), "absent")), bucket.ErrNotFound)
}

func (s suite) ranges() {
	const size = 3<<20 + 5
	data := noise(size)
	o := s.put("f", string(data))
	for _, r := range [][2]int64{{0, size}, {0, 1}, {size - 1, 1}, {4096, 2 << 20}} {
		got, err := s.read(o, r[0], r[1])
		s.check(err)
		if !bytes.Equal(got, data[r[0]:r[0]+r[1]]) {
			s.Errorf("the range %v has the wrong content", r)
		}
	}
	for _, offset := range []int64{size - 1, size + 1} {
		s.wantErr(errOf(s.read(o, offset, 2)), bucket.ErrInvalid)
	}
}

// replace returns the version that takes the place of old.
func (s suite) replace(old *bucket.Object, text string) *bucket.Object {
	s.Helper()
	o, err := s.write(bucket.Target{Name: old.Name, IfVersion: old.VersionID}, []byte(text))
	s.check(err)
	return o
}

func (s suite) replacement() {
	old := s.put("f", "old")
	live := s.replace(old, "new")
	s.wantErr(errOf(s.read(old, 0, 3)), bucket.ErrNotFound)
	for _, version := range []bucket.VersionID{0, old.VersionID} {
		s.wantErr(errOf(s.write(bucket.Target{Name: "f", IfVersion: version}, []byte("late"))), bucket.ErrPrecondition)
	}
	s.wantLive(live, []byte("new"))
	s.wantOnly("f")
}

func (s suite) oddNames() {
	names := []string{"100%", "%2F", "a#b", "a?b=c&d", "a b+c", "...", "é/日本語", "a;b,c", "{x}", `q"\`}
	for _, name := range names {
		s.wantLive(s.put(name, name), []byte(name))
	}
	s.wantOnly(names...)
}

func (s suite) listing() {
	all := []string{"d.txt", "d/a", "d/b", "d/c/x", "d/marked/x", "d/z", "e"}
	for _, name := range all {
		s.put(name, "")
	}
	for _, limit := range []int{0, 1, 2} {
		s.wantListed(bucket.Query{Limit: limit}, all, nil)
		s.wantListed(bucket.Query{Limit: limit, Prefix: "d/", Shallow: true}, []string{"d/a", "d/b", "d/z"}, []string{"d/c/", "d/marked/"})
		s.wantListed(bucket.Query{Limit: limit, From: "d/b", Before: "d/z"}, all[2:5], nil)
	}
	s.wantListed(bucket.Query{Prefix: "absent/", Shallow: true}, nil, nil)
	if !s.b.Capabilities().Folders {
		s.put("d/marked/", "")
		placeholders := []string{"d/marked/"}
		if s.b.Capabilities().SparseListings {
			placeholders = nil
		}
		s.wantListed(bucket.Query{Prefix: "d/m", Shallow: true}, placeholders, []string{"d/marked/"})
	}
}

// begin sends the first part of data or, to a store that takes them at once, all of them backwards.
func (s suite) begin(t bucket.Target, data []byte) bucket.Upload {
	s.Helper()
	upload := s.b.NewUpload(bucket.UploadSpec{Target: t, Data: bytes.NewReader(data), Parallel: true})
	manner, err := upload.Begin(s.Context())
	s.check(err)
	parts := []bucket.Part{{Length: mib}}
	if manner.Parallel {
		parts = slices.Collect(bucket.Parts(0, 0, int64(len(data))))
	}
	for _, p := range slices.Backward(parts) {
		p.Length = min(p.Length, int64(len(data))-p.Offset)
		p.CRC32C = contentOf(data[p.Offset:][:p.Length]).CRC32C
		s.check(upload.Send(s.Context(), p))
	}
	return upload
}

const mib = 1 << 20

func (s suite) commit(upload bucket.Upload, t bucket.Target, data []byte) (*bucket.Object, error) {
	defer upload.Close(s.Context())
	return upload.Commit(s.Context(), t, contentOf(data))
}

func (s suite) uploadInSteps() {
	old, data := s.put("f", "old"), noise(bucket.PartSize+10)
	target := bucket.Target{Name: "f", IfVersion: old.VersionID, Attrs: bucket.Attrs{Metadata: map[string]string{"k": "v"}}}
	upload := s.begin(target, data)
	s.wantLive(old, []byte("old"))
	o, err := s.commit(upload, target, data)
	s.check(err)
	s.wantLive(o, data)
	if !maps.Equal(s.stat("f").Metadata, target.Metadata) {
		s.Errorf("found %+v", s.stat("f"))
	}
	s.wantOnly("f")
}

func (s suite) uploadLosesRace() {
	target, data := bucket.Target{Name: "f"}, noise(mib+1)
	upload := s.begin(target, data)
	theirs := s.put("f", "theirs")
	s.wantErr(errOf(s.commit(upload, target, data)), bucket.ErrPrecondition)
	s.wantLive(theirs, []byte("theirs"))
	s.wantOnly("f")
}

func (s suite) uploadOfWrongContent() {
	target, data := bucket.Target{Name: "f"}, noise(mib+1)
	s.wantErr(errOf(s.commit(s.begin(target, data), target, make([]byte, len(data)))), bucket.ErrChecksum)
	s.wantErr(errOf(bucket.Put(s.Context(), s.b, target, strings.NewReader("bad"), contentOf([]byte("fit")))), bucket.ErrChecksum)
	s.wantOnly()
}

func (s suite) abandonedUpload() {
	s.begin(bucket.Target{Name: "f"}, noise(gcs.SendAlignment)).Close(s.Context())
	s.wantOnly()
}

// guardedAttrs checks that GuardsAttrs tells the truth, whichever its answer is.
func (s suite) guardedAttrs() {
	old, data := s.put("f", "old"), []byte("new")
	edited, err := s.b.Patch(s.Context(), bucket.Patch{Ref: old.Ref(), Set: map[string]string{"k": "v"}})
	s.check(err)
	target := bucket.Target{Name: "f", IfVersion: edited.VersionID, IfAttrs: old.AttrsID}
	upload := s.b.NewUpload(bucket.UploadSpec{Target: target, Data: bytes.NewReader(data)})
	var want error
	countsAfresh := edited.VersionID != old.VersionID && edited.AttrsID == old.AttrsID
	if old.AttrsID != 0 && !countsAfresh && upload.GuardsAttrs(int64(len(data))) {
		want = bucket.ErrPrecondition
	}
	s.wantErr(errOf(s.commit(upload, target, data)), want)
}

func (s suite) patch() {
	old := s.put("f", "old")
	o, err := s.write(bucket.Target{Name: "f", IfVersion: old.VersionID, Attrs: bucket.Attrs{Metadata: map[string]string{"a": "1", "b": "2", "c": "3"}}}, []byte("new"))
	s.check(err)
	change := bucket.Patch{Ref: old.Ref(), Set: map[string]string{"a": "4"}, Remove: []string{"b"}, Headers: &bucket.Attrs{ContentType: "text/html"}}
	s.wantErr(errOf(s.b.Patch(s.Context(), change)), bucket.ErrPrecondition)
	change.Ref = o.Ref()
	o, err = s.b.Patch(s.Context(), change)
	s.check(err)
	s.wantLive(o, []byte("new"))
	if live := s.stat("f"); !maps.Equal(live.Metadata, map[string]string{"a": "4", "c": "3"}) || live.ContentType != "text/html" {
		s.Errorf("found %+v", live)
	}
}

func (s suite) copy() {
	source := s.put("f", "text")
	from := bucket.Stored{Name: "f", Version: source.Version}
	copied, err := s.b.Copy(s.Context(), from, strings.NewReader("text"), "g")
	s.check(err)
	s.wantErr(errOf(s.b.Copy(s.Context(), from, strings.NewReader("text"), "g")), bucket.ErrPrecondition)
	s.wantLive(source, []byte("text"))
	s.check(s.b.Delete(s.Context(), source.Ref()))
	s.wantLive(copied, []byte("text"))
}

func (s suite) move() {
	old, other := s.put("f", "old"), s.put("other", "other")
	source, err := s.write(bucket.Target{Name: "f", IfVersion: old.VersionID, Attrs: bucket.Attrs{Metadata: map[string]string{"k": "v"}}}, []byte("new"))
	s.check(err)
	s.wantErr(errOf(s.b.Move(s.Context(), bucket.Move{Name: "f", Version: old.Version, To: "g"})), bucket.ErrPrecondition)
	move := bucket.Move{Name: "f", Version: source.Version, To: "other"}
	s.wantErr(errOf(s.b.Move(s.Context(), move)), bucket.ErrPrecondition)
	s.wantLive(source, []byte("new"))
	s.wantLive(other, []byte("other"))
	move.IfVersion = other.VersionID
	moved, err := s.b.Move(s.Context(), move)
	s.check(err)
	s.wantLive(moved, []byte("new"))
	if s.stat("other").Metadata["k"] != "v" {
		s.Error("the move lost the metadata")
	}
	s.wantOnly("other")
	s.wantErr(errOf(s.b.Move(s.Context(), bucket.Move{Name: "f", Version: source.Version, To: "g"})), bucket.ErrNotFound)
}

func (s suite) delete() {
	old := s.put("f", "old")
	live := s.replace(old, "new")
	s.wantErr(s.b.Delete(s.Context(), old.Ref()), bucket.ErrPrecondition)
	s.check(s.b.Delete(s.Context(), live.Ref()))
	s.wantErr(s.b.Delete(s.Context(), live.Ref()), bucket.ErrNotFound)
	s.wantOnly()
}

func (s suite) checkCreate() {
	o := s.put("f", "text")
	s.check(s.b.CheckCreate(s.Context(), "f"))
	s.check(s.b.CheckCreate(s.Context(), "g"))
	s.wantLive(o, []byte("text"))
	s.wantOnly("f")
}

func (s suite) temps() {
	temps, name := s.b.Temps(), bucket.NewTempName("f")
	temps.Mark(s.Context(), name)
	temps.Add(s.put(name, "text").Ref())
	_, id := bucket.SplitTemp(name)
	s.wantOnly(name, temps.Dir+id)
	temps.Remove(s.Context(), name)
	s.wantOnly()
}

func (s suite) uploadOnBase() {
	base := s.put("f", "one ")
	target := bucket.Target{Name: "f", IfVersion: base.VersionID}
	// The first bytes of Data are wrong, so they must come from the base.
	upload := s.b.NewUpload(bucket.UploadSpec{Target: target, Data: strings.NewReader("????two"), Base: func() bucket.Stored { return bucket.Stored{Name: "f", Version: base.Version} }})
	o, err := s.commit(upload, target, []byte("one two"))
	s.check(err)
	s.wantLive(o, []byte("one two"))
	s.wantOnly("f")
}

func (s suite) append() {
	target, data := bucket.Target{Name: "f"}, []byte("one two three")
	o, err := s.commit(s.b.NewUpload(bucket.UploadSpec{Target: target, Data: bytes.NewReader(data), Appendable: true}), target, data[:4])
	s.check(err)
	appender, late := s.b.Append(target, o.Version), s.b.Append(target, o.Version)
	defer appender.Abort()
	o.Version, err = appender.Flush(s.Context(), bytes.NewReader(data), 8, bucket.KeepOpen)
	s.check(err)
	s.wantLive(o, data[:8])
	s.wantErr(errOf(late.Flush(s.Context(), strings.NewReader("one other"), 9, bucket.Leave)), bucket.ErrPrecondition)
	o.Version, err = appender.Flush(s.Context(), bytes.NewReader(data), int64(len(data)), bucket.Finalize)
	s.check(err)
	s.wantLive(o, data)
	if s.stat("f").Appendable {
		s.Error("the finalized object is still appendable")
	}
}

func (s suite) folders() {
	ctx := s.Context()
	s.check(s.b.CreateFolder(ctx, "a/empty/"))
	s.check(s.b.CreateFolder(ctx, "taken/"))
	s.wantErr(s.b.CreateFolder(ctx, "a/"), bucket.ErrExists)
	s.wantErr(s.b.DeleteFolder(ctx, "a/"), bucket.ErrNotEmpty)
	s.put("a/f", "text")
	s.wantErr(s.b.RenameFolder(ctx, "a/", "taken/"), bucket.ErrExists)
	s.check(s.b.RenameFolder(ctx, "a/", "b/"))
	s.wantErr(errOf(s.b.StatFolder(ctx, "a/")), bucket.ErrNotFound)
	s.check(errOf(s.b.StatFolder(ctx, "b/")))
	s.wantListed(bucket.Query{Prefix: "b/", Shallow: true}, []string{"b/f"}, []string{"b/empty/"})
	s.wantLive(s.stat("b/f"), []byte("text"))
	s.check(s.b.DeleteFolder(ctx, "b/empty/"))
	s.wantErr(s.b.DeleteFolder(ctx, "b/empty/"), bucket.ErrNotFound)
}
