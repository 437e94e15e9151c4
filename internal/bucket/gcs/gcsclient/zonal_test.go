package gcsclient_test

import (
	"bytes"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// zonalBucket is as awkward as the service may be.
func zonalBucket(t *testing.T, grpc bool) (*gcssim.Server, gcs.API) {
	t.Helper()
	s := startServer(t)
	stored := s.ZonalBucket("data")
	stored.SizesLag, stored.FinalizingRenumbers, stored.RequesterPays = true, true, true
	b := newClient(t, gcsclient.Options{Endpoint: s.Endpoint, Anonymous: true, GRPC: grpc, BillingProject: "payer"}).Bucket("data")
	_, err := b.Layout(t.Context(), "")
	check(t, err)
	return s, b
}

var logTarget = bucket.Target{Name: "d/log", Attrs: bucket.Attrs{ContentType: "text/plain", Metadata: map[string]string{"made": "now"}}}

func flush(t *testing.T, a bucket.Appender, data []byte, then bucket.Ending) bucket.Version {
	t.Helper()
	v, err := a.Flush(t.Context(), bytes.NewReader(data), int64(len(data)), then)
	check(t, err)
	return v
}

var zonalConformance = map[string]func(*testing.T, gcs.API){
	"growth": func(t *testing.T, b gcs.API) {
		data, a := random(5<<20), b.Append(logTarget, bucket.Version{})
		generation := flush(t, a, nil, bucket.KeepOpen).VersionID
		for _, size := range []int{0, 1, 1000, 1000, len(data)} {
			want := bucket.Version{VersionID: generation, Size: int64(size), Appendable: true}
			got := flush(t, a, data[:size], bucket.KeepOpen)
			o, err := b.Stat(t.Context(), logTarget.Name)
			check(t, err)
			if got != want || o.Version != want || o.ContentType != "text/plain" {
				t.Fatalf("flushed %+v and found %+v, want %+v", got, o, want)
			}
			if size > 0 {
				wantContent(t, b, o, data[:size])
			}
		}
		page, err := b.List(t.Context(), bucket.Query{})
		check(t, err)
		if listed := page.Objects[0]; !listed.Appendable || listed.HasCRC32C() {
			t.Errorf("listed %+v", listed)
		}
		final := flush(t, a, data, bucket.Finalize)
		o, err := b.Stat(t.Context(), logTarget.Name)
		check(t, err)
		if o.Version != final || final.Appendable || !final.Holds(content(data)) {
			t.Errorf("finalized %+v and found %+v", final, o)
		}
	},
	"takeover": func(t *testing.T, b gcs.API) {
		first := b.Append(logTarget, bucket.Version{})
		v := flush(t, first, []byte("one "), bucket.KeepOpen)
		second := b.Append(logTarget, v)
		flush(t, second, []byte("one two "), bucket.KeepOpen)
		for _, late := range []bucket.Appender{first, first, b.Append(logTarget, v)} {
			_, err := late.Flush(t.Context(), bytes.NewReader([]byte("one two late")), 12, bucket.KeepOpen)
			wantErr(t, err, bucket.ErrPrecondition)
		}
		v = flush(t, second, []byte("one two three"), bucket.Leave) // nobody who had to fail has ended its stream
		wantContent(t, b, &bucket.Object{Name: logTarget.Name, Version: v}, []byte("one two three"))
	},
	"move": func(t *testing.T, b gcs.API) {
		v := flush(t, b.Append(logTarget, bucket.Version{}), []byte("one "), bucket.Leave)
		o, err := b.Move(t.Context(), bucket.Move{Name: logTarget.Name, Version: v, To: "moved"})
		check(t, err)
		o.Version = flush(t, b.Append(bucket.Target{Name: "moved"}, o.Version), []byte("one two"), bucket.Leave)
		wantContent(t, b, o, []byte("one two"))
		_, err = b.Append(logTarget, v).Flush(t.Context(), bytes.NewReader([]byte("one 2")), 5, bucket.Leave)
		wantErr(t, err, bucket.ErrNotFound)
	},
	"refusals": func(t *testing.T, b gcs.API) {
		v := flush(t, b.Append(logTarget, bucket.Version{}), []byte("one"), bucket.Finalize)
		_, err := b.Append(logTarget, bucket.Version{}).Flush(t.Context(), nil, 0, bucket.Leave)
		wantErr(t, err, bucket.ErrPrecondition)
		_, err = tryPut(t, b, bucket.Target{Name: "f"}, nil)
		wantErr(t, err, bucket.ErrInvalid)
		_, err = b.Compose(t.Context(), bucket.Target{Name: "f"}, []bucket.Ref{{Name: logTarget.Name, VersionID: v.VersionID}}, v.Content())
		wantErr(t, err, bucket.ErrInvalid)
		_, err = tryRead(t, b, bucket.Range{Name: logTarget.Name, VersionID: v.VersionID, Offset: 2, Length: 2})
		wantErr(t, err, bucket.ErrInvalid)
	},
}

func TestZonalConformance(t *testing.T) {
	for name, test := range zonalConformance {
		t.Run(name, func(t *testing.T) {
			overBoth(t, func(t *testing.T, grpc bool) {
				_, b := zonalBucket(t, grpc)
				test(t, b)
			})
			memory := buckettest.New()
			memory.Hierarchical, memory.Zonal = true, true
			t.Run("memory", func(t *testing.T) { test(t, memory) })
		})
	}
}

func TestFlushOnAnOpenStreamIsOneRequestForTheNewBytes(t *testing.T) {
	s, b := zonalBucket(t, true)
	data, a := random(1000), b.Append(logTarget, bucket.Version{})
	flush(t, a, data[:900], bucket.KeepOpen)
	s.Take()
	flush(t, a, data, bucket.KeepOpen)
	if stats := s.Take(); stats.Requests() != 1 || stats.Uploaded != 100 {
		t.Errorf("got %+v", stats)
	}
}

func TestAppendsSurviveAFaultInAnyRequest(t *testing.T) {
	data := random(4000)
	for _, fault := range []gcssim.Fault{gcssim.Unavailable, gcssim.Stall, gcssim.LoseReply, gcssim.CutBody, gcssim.FlipByte} {
		for i := range 20 {
			step, redirects := i/2, i%2 == 1
			t.Run(fmt.Sprint(fault, " in request ", step, ", redirects ", redirects), func(t *testing.T) {
				t.Parallel()
				s, b := zonalBucket(t, true)
				s.Bucket("data").RedirectsAppends = redirects
				seen := -1
				s.SetFaults(func(gcssim.Request) gcssim.Fault {
					if seen++; seen != step {
						return gcssim.None
					}
					return fault
				})
				b = buckettest.Retrying(b, request.Policy{MaxSleep: time.Millisecond, WriteStallTimeout: 200 * time.Millisecond})
				a := b.Append(logTarget, bucket.Version{})
				flush(t, a, data[:1000], bucket.KeepOpen)
				flush(t, a, data[:2000], bucket.Leave)
				flush(t, a, data[:3000], bucket.KeepOpen)
				v := flush(t, a, data, bucket.Finalize)
				o := s.Bucket("data").Get(logTarget.Name)
				wantBytes(t, o.Bytes(), data)
				if o.Generation != int64(v.VersionID) || o.Unfinalized || !v.Holds(content(data)) {
					t.Errorf("got %+v for %+v", v, o)
				}
			})
		}
	}
}

func TestAnotherWritersBytesAreNotTakenForALostFlush(t *testing.T) {
	s, b := zonalBucket(t, true)
	a, data := b.Append(logTarget, bucket.Version{}), bytes.NewReader([]byte("one ours"))
	flush(t, a, []byte("one "), bucket.KeepOpen)
	s.SetFaults(once(gcssim.Unavailable))
	_, err := a.Flush(t.Context(), data, 8, bucket.KeepOpen)
	wantErr(t, err, bucket.ErrUnavailable)
	s.Bucket("data").Append(logTarget.Name, []byte("else"))
	_, err = a.Flush(t.Context(), data, 8, bucket.KeepOpen)
	wantErr(t, err, bucket.ErrPrecondition)
}

func TestZonalDownloadOverGRPCYieldsNoDamagedByte(t *testing.T) {
	s, b := zonalBucket(t, true)
	o := s.Bucket("data").PutUnfinalized("f", random(3<<20))
	s.SetFaults(once(gcssim.FlipByte))
	got, err := tryRead(t, b, bucket.Range{Name: "f", VersionID: bucket.VersionID(o.Generation), Length: o.Size})
	if !errors.Is(err, bucket.ErrUnavailable) || !bytes.HasPrefix(o.Bytes(), got) {
		t.Errorf("got %d bytes and %v", len(got), err)
	}
}
