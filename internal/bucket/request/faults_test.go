package request_test

import (
	"bytes"
	"errors"
	"hash/crc32"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const chunk = gcs.SendAlignment

// rig is the real client under the wrapper, and a hierarchical bucket with one object, "d/f".
type rig struct {
	*testing.T
	gcs.API
	server *gcssim.Server
	stored *gcssim.Bucket
	old    *gcssim.Object
	ref    bucket.Ref
	data   []byte // differs from the object's

	retries int
}

func newRig(t *testing.T) *rig { return newRigOver(t, false, time.Minute) }

// newRigOver needs a long stall timeout unless the test stalls: on a busy machine a short one leaves sound attempts in doubt.
func newRigOver(t *testing.T, grpc bool, stall time.Duration) *rig {
	t.Parallel()
	s, err := gcssim.Start()
	check(t, err)
	t.Cleanup(s.Close)
	c, err := gcsclient.NewClient(t.Context(), gcsclient.Options{Endpoint: s.Endpoint, Anonymous: true, GRPC: grpc})
	check(t, err)
	t.Cleanup(c.Close)
	r := &rig{T: t, server: s, stored: s.HierarchicalBucket("data")}
	r.old = r.stored.PutSynthetic("d/f", 4*chunk+1)
	r.ref, r.data = bucket.Ref{Name: "d/f", VersionID: bucket.VersionID(r.old.Generation)}, r.old.Range(1, 4*chunk)
	r.API = retrying(c.Bucket("data"), func() { r.retries++ }, request.Policy{
		Deadline: time.Minute, WriteDeadline: time.Minute, MaxSleep: time.Millisecond,
		StallTimeout: stall, WriteStallTimeout: stall,
	})
	return r
}

// fail gives the next requests these faults.
func (r *rig) fail(faults ...gcssim.Fault) {
	r.server.SetFaults(func(gcssim.Request) (f gcssim.Fault) {
		if len(faults) > 0 {
			f, faults = faults[0], faults[1:]
		}
		return f
	})
}

func (r *rig) holds(name string, want []byte) {
	r.Helper()
	if o := r.stored.Get(name); o == nil || !bytes.Equal(o.Bytes(), want) {
		r.Errorf("%s does not hold the %d bytes wanted", name, len(want))
	}
}

func (r *rig) isLive(o *bucket.Object, err error) {
	r.Helper()
	check(r.T, err)
	if live := r.stored.Get(o.Name); live == nil || live.Generation != int64(o.VersionID) {
		r.Errorf("got %+v, which is not the live version", o)
	}
}

func (r *rig) hasFolders(want ...string) {
	r.Helper()
	if got := r.stored.Folders(); !slices.Equal(got, want) {
		r.Errorf("got folders %q, want %q", got, want)
	}
}

func (r *rig) put(t bucket.Target) (*bucket.Object, error) {
	return r.Put(r.Context(), t, bytes.NewReader(r.data), content(r.data))
}

func (r *rig) move(to string) (*bucket.Object, error) {
	version := bucket.Version{VersionID: bucket.VersionID(r.old.Generation), Size: r.old.Size, Checksum: r.old.CRC32C, ChecksumKind: bucket.CRC32C}
	return r.Move(r.Context(), bucket.Move{Name: r.old.Name, Version: version, To: to})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantErr(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func content(data []byte) bucket.Content {
	return bucket.Content{Size: int64(len(data)), CRC32C: crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli))}
}

// calls each arm the faults just before the request under test, and check its effect.
var calls = map[string]func(r *rig, arm func()){
	"Layout": func(r *rig, arm func()) {
		arm()
		if layout, err := r.Layout(r.Context(), ""); err != nil || !layout.Hierarchical {
			r.Errorf("got %+v, %v", layout, err)
		}
	},
	"Stat": func(r *rig, arm func()) {
		arm()
		r.isLive(r.Stat(r.Context(), "d/f"))
	},
	"List": func(r *rig, arm func()) {
		arm()
		if page, err := r.List(r.Context(), bucket.Query{}); err != nil || len(page.Objects) != 1 {
			r.Errorf("got %+v, %v", page, err)
		}
	},
	"Read": func(r *rig, arm func()) {
		arm()
		body, err := r.Read(r.Context(), bucket.Range{Name: "d/f", VersionID: bucket.VersionID(r.old.Generation), Offset: 1, Length: 4 * chunk})
		check(r.T, err)
		if got, err := io.ReadAll(body); errors.Join(err, body.Close()) != nil || !bytes.Equal(got, r.data) {
			r.Errorf("got %d bytes, %v", len(got), err)
		}
	},
	"Put": func(r *rig, arm func()) {
		arm()
		r.isLive(r.put(bucket.Target{Name: "d/f", IfVersion: bucket.VersionID(r.old.Generation)}))
		r.holds("d/f", r.data)
	},
	"StartUpload": func(r *rig, arm func()) { r.upload(arm, func() {}, func() {}) },
	"Send":        func(r *rig, arm func()) { r.upload(func() {}, arm, func() {}) },
	"Finish":      func(r *rig, arm func()) { r.upload(func() {}, func() {}, arm) },
	"Compose": func(r *rig, arm func()) {
		twice := bytes.Repeat(r.old.Bytes(), 2)
		arm()
		r.isLive(r.Compose(r.Context(), bucket.Target{Name: "d/f", IfVersion: bucket.VersionID(r.old.Generation)}, []bucket.Ref{r.ref, r.ref}, content(twice)))
		r.holds("d/f", twice)
	},
	"Patch": func(r *rig, arm func()) {
		arm()
		if o, err := r.Patch(r.Context(), bucket.Patch{Ref: r.ref, Set: map[string]string{"k": "v"}}); err != nil || o.Metadata["k"] != "v" {
			r.Errorf("got %+v, %v", o, err)
		}
	},
	"Move": func(r *rig, arm func()) {
		arm()
		r.isLive(r.move("g"))
		r.holds("g", r.old.Bytes())
	},
	"Delete": func(r *rig, arm func()) {
		arm()
		if err := r.Delete(r.Context(), r.ref); err != nil || r.stored.Get("d/f") != nil {
			r.Errorf("got %v and objects %q", err, r.stored.Names())
		}
	},
	"StatFolder": func(r *rig, arm func()) {
		arm()
		_, err := r.StatFolder(r.Context(), "d/")
		check(r.T, err)
	},
	"CreateFolder": func(r *rig, arm func()) {
		arm()
		check(r.T, r.CreateFolder(r.Context(), "e/"))
		r.hasFolders("d/", "e/")
	},
	"DeleteFolder": func(r *rig, arm func()) {
		r.stored.PutFolder("e/")
		arm()
		check(r.T, r.DeleteFolder(r.Context(), "e/"))
		r.hasFolders("d/")
	},
	"RenameFolder": func(r *rig, arm func()) {
		arm()
		check(r.T, r.RenameFolder(r.Context(), "d/", "e/"))
		r.hasFolders("e/")
	},
}

func (r *rig) upload(beforeStart, beforeSend, beforeFinish func()) {
	beforeStart()
	u, err := r.StartUpload(r.Context(), bucket.Target{Name: "g"})
	check(r.T, err)
	beforeSend()
	check(r.T, u.Send(r.Context(), bytes.NewReader(r.data), 2*chunk))
	beforeFinish()
	r.isLive(u.Finish(r.Context(), bytes.NewReader(r.data), content(r.data)))
	r.holds("g", r.data)
}

func TestEveryCallSurvivesEveryFault(t *testing.T) {
	withBody := []string{"Read", "Put", "Send", "Finish"}
	for name, c := range map[string]struct {
		faults []gcssim.Fault
		only   []string
	}{
		"503 then 429": {faults: []gcssim.Fault{gcssim.Unavailable, gcssim.Throttled}},
		"stall":        {faults: []gcssim.Fault{gcssim.Stall}},
		"lost reply":   {faults: []gcssim.Fault{gcssim.LoseReply, gcssim.None, gcssim.Unavailable}},
		"cut body":     {faults: []gcssim.Fault{gcssim.CutBody, gcssim.Unavailable, gcssim.CutBody}, only: withBody},
		"stalled body": {faults: []gcssim.Fault{gcssim.StallBody}, only: withBody},
		"wrong byte":   {faults: []gcssim.Fault{gcssim.FlipByte, gcssim.FlipByte}, only: []string{"Put"}},
	} {
		for method, call := range calls {
			if c.only != nil && !slices.Contains(c.only, method) {
				continue
			}
			for protocol, grpc := range map[string]bool{"http": false, "grpc": true} {
				t.Run(name+"/"+method+"/"+protocol, func(t *testing.T) {
					stall := time.Minute
					if c.faults[0] == gcssim.Stall || c.faults[0] == gcssim.StallBody {
						stall = 100 * time.Millisecond
					}
					r := newRigOver(t, grpc, stall)
					call(r, func() { r.fail(c.faults...) })
					if r.retries == 0 {
						t.Error("no retry was reported")
					}
				})
			}
		}
	}
}

func TestPermanentFailuresAreNotRetried(t *testing.T) {
	r := newRig(t)
	r.fail(gcssim.Forbidden)
	_, err := r.Stat(t.Context(), "d/f")
	wantErr(t, err, bucket.ErrPermission)

	r.fail(slices.Repeat([]gcssim.Fault{gcssim.FlipByte}, 100)...)
	_, err = r.put(bucket.Target{Name: "g"})
	wantErr(t, err, bucket.ErrChecksum)
	u, err := r.StartUpload(t.Context(), bucket.Target{Name: "g"})
	check(t, err)
	_, err = u.Finish(t.Context(), bytes.NewReader(r.data), content(r.data))
	wantErr(t, err, bucket.ErrChecksum)
	r.fail()
	wantErr(t, r.Delete(t.Context(), bucket.Ref{Name: "g", VersionID: 1}), bucket.ErrNotFound)
	wantErr(t, r.CreateFolder(t.Context(), "d/"), bucket.ErrExists)
}

func TestAnotherClientsWorkIsNotTakenForOurs(t *testing.T) {
	r := newRig(t)
	same := r.stored.Put("same", r.data)
	r.stored.Put("same size", r.old.Range(0, 4*chunk))
	r.stored.Put("copy", r.old.Bytes())
	for _, target := range []bucket.Target{
		{Name: "same size"},
		{Name: "same", Attrs: bucket.Attrs{Metadata: map[string]string{"mtime": "now"}}},
		{Name: "deleted", IfVersion: bucket.VersionID(same.Generation)},
	} {
		r.fail(gcssim.Unavailable)
		_, err := r.put(target)
		wantErr(t, err, bucket.ErrPrecondition)
	}
	r.fail(gcssim.Unavailable)
	_, err := r.move("copy")
	wantErr(t, err, bucket.ErrPrecondition)

	r.fail(gcssim.Unavailable)
	_, err = r.Compose(t.Context(), bucket.Target{Name: "same", IfVersion: bucket.VersionID(same.Generation)}, []bucket.Ref{{Name: "absent"}}, content(r.data))
	wantErr(t, err, bucket.ErrNotFound)

	r.stored.PutFolder("e/")
	r.fail(gcssim.Unavailable)
	wantErr(t, r.RenameFolder(t.Context(), "d/", "e/"), bucket.ErrExists)
	r.fail(gcssim.Unavailable)
	wantErr(t, r.RenameFolder(t.Context(), "absent/", "f/"), bucket.ErrNotFound)
}

func TestThrottledAttemptIsNoSuccess(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	r.stored.Put("same", r.data)
	r.fail(gcssim.Throttled)
	_, err := r.put(bucket.Target{Name: "same"})
	wantErr(t, err, bucket.ErrPrecondition)
	r.fail(gcssim.Throttled)
	wantErr(t, r.Delete(ctx, bucket.Ref{Name: "absent", VersionID: 1}), bucket.ErrNotFound)
	r.fail(gcssim.Throttled)
	wantErr(t, r.Delete(ctx, bucket.Ref{Name: "same", VersionID: 1}), bucket.ErrPrecondition)
	r.fail(gcssim.Throttled)
	wantErr(t, r.CreateFolder(ctx, "d/"), bucket.ErrExists)
	r.fail(gcssim.Throttled)
	wantErr(t, r.DeleteFolder(ctx, "absent/"), bucket.ErrNotFound)
	r.fail(gcssim.Throttled)
	wantErr(t, r.RenameFolder(ctx, "absent/", "d/"), bucket.ErrNotFound)

	r.fail(gcssim.LoseReply, gcssim.Throttled) // the first attempt stays in doubt
	check(t, r.CreateFolder(ctx, "e/"))
}

func TestResumedReadNeverMixesVersions(t *testing.T) {
	r := newRig(t)
	r.fail(gcssim.CutBody)
	body, err := r.Read(t.Context(), bucket.Range{Name: "d/f", VersionID: bucket.VersionID(r.old.Generation), Length: r.old.Size})
	check(t, err)
	r.stored.PutSynthetic("d/f", r.old.Size)
	got, err := io.ReadAll(body)
	check(t, body.Close())
	wantErr(t, err, bucket.ErrNotFound)
	if !bytes.HasPrefix(r.old.Bytes(), got) {
		t.Error("got bytes of another version")
	}
}
