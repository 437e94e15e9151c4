package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

func TestConformance(t *testing.T) {
	for name, disguise := range map[string]s3test.Disguise{"as it is": {}, "nameless": nameless} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			buckettest.Conform(t, func(t *testing.T) bucket.Bucket { return newWorld(t, disguise).Bucket })
		})
	}
}

func TestServerThatIgnoresAConditionGetsNoWrite(t *testing.T) {
	for _, header := range []string{"If-Match", "If-None-Match", "X-Amz-Copy-Source-If-Match"} {
		w := newWorld(t, s3test.Disguise{Drop: []string{header}})
		if header == "X-Amz-Copy-Source-If-Match" { // If-Match would guard the same copy.
			w.proxy.Observe(func(r *http.Request) {
				if r.Header.Get("X-Amz-Copy-Source") != "" {
					r.Header.Del("If-Match")
				}
			})
		}
		w.ok(w.other.Put("theirs", []byte("1")))
		w.fails(errOf(format.PutText(w.Context(), w.Bucket, "f", "", nil, time.Now())), ErrIgnoresConditions)
		w.fails(w.Delete(w.Context(), w.stat("theirs").Ref()), ErrIgnoresConditions)
		w.holds("theirs", "1")

		w.opts.Unconditional = true
		w.connect()
		w.put("f", "2", nil)
		w.holds("f", "2", "theirs", "1")
	}
}

func TestWriteThatLosesARaceAfterItsLookOverwritesNothing(t *testing.T) {
	changes := map[string]func(w *world, old *bucket.Object) error{
		"put": func(w *world, old *bucket.Object) error {
			return errOf(bucket.Put(w.Context(), w.Bucket, bucket.Target{Name: "f", IfVersion: old.VersionID}, strings.NewReader(""), bucket.Content{}))
		},
		"patch": func(w *world, old *bucket.Object) error {
			return errOf(w.Patch(w.Context(), bucket.Patch{Ref: old.Ref(), Set: map[string]string{"k": "v"}}))
		},
		"move": func(w *world, old *bucket.Object) error {
			return errOf(w.Move(w.Context(), bucket.Move{Name: "source", Version: w.stat("source").Version, To: "f", IfVersion: old.VersionID}))
		},
	}
	for name, change := range changes {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, nameless)
			old := w.put("f", "old", nil)
			w.put("source", large, nil)
			var race sync.Once
			w.proxy.Observe(func(r *http.Request) {
				if r.Method != http.MethodHead {
					race.Do(func() { _ = w.other.Put("f", []byte("theirs")) })
				}
			})
			w.fails(change(w, old), bucket.ErrPrecondition)
			w.holds("f", "theirs", "source", large)
		})
	}
}

func TestWriteDoesNotBringARemovedObjectBack(t *testing.T) {
	w := newWorld(t, s3test.Disguise{})
	old := w.put("f", "old", nil)
	w.ok(w.other.Delete("f"))
	w.fails(errOf(bucket.Put(w.Context(), w.Bucket, bucket.Target{Name: "f", IfVersion: old.VersionID}, strings.NewReader(""), bucket.Content{})), bucket.ErrPrecondition)
	w.holds()
}

func TestWriteAndRemovalOfAPlaceholderLeaveWhatIsBelowIt(t *testing.T) {
	w := newWorld(t, s3test.Disguise{})
	dir := w.put("d/", "", nil)
	w.put("d/f", "kept", nil)
	dir, err := w.Patch(w.Context(), bucket.Patch{Ref: dir.Ref(), Set: map[string]string{"k": "v"}})
	w.ok(err)
	w.ok(w.Delete(w.Context(), dir.Ref()))
	data, err := w.other.Get("d/f")
	w.want(string(data) == "kept", "got %q, %v", data, err)
}

func TestFaultAtEveryRequest(t *testing.T) {
	for _, fault := range []gcssim.Fault{gcssim.LoseReply, gcssim.FlipByte, gcssim.CutBody} {
		t.Run(fmt.Sprint(fault), func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, nameless)
			w.ok(w.Delete(w.Context(), w.put("first", "?", nil).Ref()))
			for step, reached := 0, true; reached; step++ {
				var seen atomic.Int64
				w.once(fault, func(gcssim.Request) bool { return seen.Add(1) > int64(step) })
				for _, text := range []string{"small", large} {
					o, err := w.Patch(w.Context(), bucket.Patch{Ref: w.put("a", text, nil).Ref(), Set: map[string]string{"k": "v"}})
					w.ok(err)
					o, err = w.Move(w.Context(), bucket.Move{Name: "a", Version: o.Version, To: "b"})
					w.ok(err)
					w.holds("b", text)
					w.ok(w.Delete(w.Context(), o.Ref()))
				}
				w.holds()
				reached = seen.Load() > int64(step)
			}
		})
	}
}

func TestFaultDoesNotMakeALookalikeOurOwn(t *testing.T) {
	w := newWorld(t, nameless)
	lock := w.put("lock", "", nil)
	var heads atomic.Int64
	w.proxy.Observe(func(r *http.Request) {
		if r.Method == http.MethodHead && heads.Add(1) == 2 {
			_ = w.other.Put("lock", nil)
		}
	})
	w.once(gcssim.LoseReply, func(r gcssim.Request) bool { return r.Method == http.MethodDelete })
	w.ok(w.Delete(w.Context(), lock.Ref()))

	sameTime := map[string]string{format.KeyMtime: format.MtimeText(1e18)}
	w.put("f", "theirs", sameTime)
	w.once(gcssim.Unavailable, func(gcssim.Request) bool { return true })
	w.fails(errOf(format.PutText(w.Context(), w.Bucket, "f", "ours!!", sameTime, time.Now())), bucket.ErrPrecondition)
	w.holds("f", "theirs", "lock", "")
}

func TestServerWithoutCRC32CStillChecksAnUpload(t *testing.T) {
	w := newWorld(t, s3test.Disguise{Drop: []string{"X-Amz-Checksum-Crc32c"}})
	w.opts.Unconditional = true
	w.connect()
	w.put("a", "first", nil)
	w.once(gcssim.FlipByte, func(r gcssim.Request) bool { return r.Kind == gcssim.Write })
	w.put("b", "second", nil)
	w.holds("a", "first", "b", "second")
}

func TestDamagedSmallDownloadIsNotUsed(t *testing.T) {
	w := newWorld(t, s3test.Disguise{})
	o := w.put("f", "content", nil)
	w.once(gcssim.FlipByte, func(r gcssim.Request) bool { return r.Kind == gcssim.Read })
	w.fails(errOf(w.Read(w.Context(), bucket.Range{Name: "f", VersionID: o.VersionID, Length: o.Size, ToEnd: true})), bucket.ErrChecksum)
}

func TestRangeOfAVersionThatAShorterOneReplaced(t *testing.T) {
	w := newWorld(t, s3test.Disguise{})
	o := w.put("f", large, nil)
	w.ok(w.other.Put("f", []byte("short")))
	w.fails(errOf(w.Read(w.Context(), bucket.Range{Name: "f", VersionID: o.VersionID, Offset: 1000, Length: 10})), bucket.ErrNotFound)
}

func TestRenameThatWasCutShortGoesOn(t *testing.T) {
	for _, text := range []string{"small", large} {
		w := newWorld(t, s3test.Disguise{})
		move := bucket.Move{Name: "a", Version: w.put("a", text, nil).Version, To: "b"}
		w.once(gcssim.Forbidden, func(r gcssim.Request) bool { return r.Method == http.MethodDelete && r.Object == "a" })
		w.fails(errOf(w.Move(w.Context(), move)), bucket.ErrPermission)
		w.holds("a", text, "b", text)
		w.connect()
		w.ok(errOf(w.Move(w.Context(), move)))
		w.holds("b", text)
	}
}

func TestRepeatedPatchFindsOnlyItsOwnResult(t *testing.T) {
	w := newWorld(t, nameless)
	u, content := w.sendParts("f")
	old, err := u.Commit(w.Context(), bucket.Target{Name: "f"}, content)
	w.ok(err)
	w.opts.KMSKey = "test-key" // With it, a copy has another ETag.
	w.connect()
	patch := bucket.Patch{Ref: old.Ref(), Set: map[string]string{"k": "v"}}
	first, err := w.Patch(w.Context(), patch)
	w.ok(err)
	w.connect()
	again, err := w.Patch(w.Context(), patch)
	w.ok(err)
	w.want(first.VersionID != old.VersionID && again.VersionID == first.VersionID, "%d became %d, and then %d", old.VersionID, first.VersionID, again.VersionID)
	w.fails(errOf(w.Patch(w.Context(), bucket.Patch{Ref: old.Ref(), Set: map[string]string{"k": "other"}})), bucket.ErrPrecondition)

	touch := bucket.Patch{Ref: first.Ref(), Set: map[string]string{format.KeyMtime: format.MtimeText(1e18)}}
	w.ok(errOf(w.Patch(w.Context(), touch)))
	head, err := w.other.Head("f")
	w.ok(err)
	head.Metadata["mtime"] = "1500000000"
	w.ok(w.other.PutWith("f", []byte("edited, with its metadata kept"), head.Metadata))
	w.fails(errOf(w.Patch(w.Context(), touch)), bucket.ErrPrecondition)
}

func TestFinishedMoveIsToldFromALookalike(t *testing.T) {
	w := newWorld(t, nameless)
	move := bucket.Move{Name: "a", Version: w.put("a", "same", nil).Version, To: "b", IfVersion: w.put("b", "same", nil).VersionID}
	moved, err := w.Move(w.Context(), move)
	w.ok(err)
	w.ok(errOf(w.Patch(w.Context(), bucket.Patch{Ref: moved.Ref(), Set: map[string]string{"k": "v"}})))
	w.ok(errOf(move.FindResult(w.Context(), w.Stat, bucket.ErrNotFound)))
	w.ok(w.other.Put("b", []byte("else")))
	w.fails(errOf(move.FindResult(w.Context(), w.Stat, bucket.ErrNotFound)), bucket.ErrNotFound)
}

func (w *world) sendParts(name string) (bucket.Upload, bucket.Content) {
	w.Helper()
	content := bucket.Content{Size: int64(len(large)), CRC32C: checksum.Of([]byte(large))}
	u := w.NewUpload(bucket.UploadSpec{Target: bucket.Target{Name: name}, Data: strings.NewReader(large), Parallel: true})
	w.ok(errOf(u.Begin(w.Context())))
	w.ok(u.Send(w.Context(), bucket.Part{Length: content.Size, CRC32C: content.CRC32C}))
	return u, content
}

func TestFileThatIsRenamedDuringItsUploadIsSentOnce(t *testing.T) {
	w := newWorld(t, s3test.Disguise{})
	u, content := w.sendParts("temp")
	w.proxy.Take()
	w.ok(errOf(u.Commit(w.Context(), bucket.Target{Name: "final"}, content)))
	u.Close(w.Context())
	w.want(w.proxy.Take().Uploaded < 10<<10, "the content was sent again")
	w.holds("final", large)
}

func TestSweepAbortsADeadMountsUpload(t *testing.T) {
	w := newWorld(t, nameless)
	w.sendParts("d/f")
	before, err := w.other.Uploads("d/f")
	w.ok(err)
	w.connect()
	w.ok(w.Temps().Sweep(w.Context(), time.Now().Add(24*time.Hour)))
	after, err := w.other.Uploads("d/f")
	w.want(before == 1 && after == 0 && err == nil, "%d uploads became %d: %v", before, after, err)
	w.holds()
}

func TestListingWithoutMetadata(t *testing.T) {
	w := newWorld(t, nameless)
	link, target := format.NewSymlink("target", true)
	w.put("link", target, link)
	w.put("own", "text", map[string]string{format.KeyMtime: format.MtimeText(1e18)})
	w.ok(w.other.PutWith("their link", []byte("target"), map[string]string{"mode": "41471"}))
	w.want(format.Mtime(w.listed()["own"]) == 1e18, "a listing has changed a time that the client knew")

	w.connect()
	w.proxy.Take()
	listed := w.listed()
	got, _ := format.Symlink(listed["link"])
	w.want(got == "target" && w.proxy.Take().Stats == 1, "the link is listed as %+v", listed["link"])
	theirs := listed["their link"]
	w.fails(errOf(w.Read(w.Context(), bucket.Range{Name: theirs.Name, VersionID: theirs.VersionID, Length: theirs.Size})), bucket.ErrNotFound)
	w.stat("their link")
	_, isLink := format.Symlink(w.listed()["their link"])
	w.want(isLink, "a listing has turned a known link into a file")

	w.opts.ListMetadata = true
	w.connect()
	w.want(format.Mtime(w.listed()["own"]) == 1e18, "the listing has not asked for the time")
}

func TestUnsortedListingIsRefused(t *testing.T) {
	pages := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		name := cmp.Or(r.FormValue("continuation-token"), "b")
		fmt.Fprintf(out, "<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>a</NextContinuationToken><Contents><Key>%s</Key></Contents></ListBucketResult>", name)
	}))
	defer pages.Close()
	w := &world{T: t, other: &s3test.Bucket{Name: "data"}, opts: Options{Endpoint: pages.URL}}
	c := w.connect()
	w.fails(bucket.EachObject(t.Context(), w.Bucket, bucket.Query{}, func(*bucket.Object) error { return nil }), errUnsorted)
	err := c.Probe(t.Context(), "s3:data--use1-az4--x-s3", "", newRunner())
	w.want(err != nil && strings.Contains(err.Error(), "S3 Express"), "got %v", err)
}

func TestSeaweedFSPagesAreSortedTogether(t *testing.T) {
	pages := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		out.Header().Set("Server", "SeaweedFS 30GB 4.18")
		page := "<IsTruncated>true</IsTruncated><NextContinuationToken>next</NextContinuationToken><Contents><Key>d/a</Key></Contents>"
		if r.URL.Query().Has("continuation-token") {
			page = "<Contents><Key>d.txt</Key></Contents>"
		}
		fmt.Fprintf(out, "<ListBucketResult>%s</ListBucketResult>", page)
	}))
	defer pages.Close()
	w := &world{T: t, other: &s3test.Bucket{Name: "data"}, opts: Options{Endpoint: pages.URL}}
	w.connect()
	page, err := w.List(t.Context(), bucket.Query{})
	w.ok(err)
	w.want(len(page.Objects) == 2 && page.Objects[0].Name == "d.txt" && page.NextToken == "", "got %+v", page)
}

func TestClientFollowsTheBucketsRegion(t *testing.T) {
	const atOnce = 4
	var misdirected sync.WaitGroup
	misdirected.Add(atOnce)
	service := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if !strings.Contains(r.Header.Get("Authorization"), "/eu-west-1/") {
			misdirected.Done()
			misdirected.Wait()
			out.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
			out.WriteHeader(http.StatusMovedPermanently)
		} else if r.Header.Get("X-Amz-Request-Payer") != "requester" {
			out.WriteHeader(http.StatusForbidden)
		}
	}))
	defer service.Close()
	w := &world{T: t, other: &s3test.Bucket{Name: "data"}, opts: Options{Endpoint: service.URL, RequesterPays: true}}
	w.connect()
	var stats errgroup.Group
	for range atOnce {
		stats.Go(func() error { return errOf(w.Stat(t.Context(), "f")) })
	}
	w.ok(stats.Wait())
}

func TestSlowCompletionIsNotAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reply, server := io.Pipe()
		go func() {
			for range 10 {
				time.Sleep(longestSilence / 2)
				fmt.Fprint(server, " ")
			}
		}()
		runner, start := newRunner(), time.Now()
		runner.WriteStallTimeout, runner.MaxAttempts = time.Second, 1
		err := runner.Writing(metrics.CompleteUpload, "f").Run(t.Context(), func(ctx context.Context) error {
			context.AfterFunc(ctx, func() { server.CloseWithError(ctx.Err()) })
			return errOf(io.ReadAll(slowReply{reply, ctx}))
		})
		if took := time.Since(start); !errors.Is(err, bucket.ErrUnavailable) || took < 6*longestSilence || took > 7*longestSilence {
			t.Errorf("got %v after %v, want a stall once the server has long been silent", err, took)
		}
	})
}

func TestEncryptionIsAskedForAndKept(t *testing.T) {
	w := newWorld(t, s3test.Disguise{})
	w.opts.KMSKey = "test-key"
	w.connect()
	w.put("small", "text", nil)
	w.put("large", large, nil)
	w.opts.KMSKey = ""
	w.connect()
	for _, name := range []string{"small", "large"} {
		o, err := w.Patch(w.Context(), bucket.Patch{Ref: w.stat(name).Ref(), Set: map[string]string{"k": "v"}})
		w.ok(err)
		o, err = w.Move(w.Context(), bucket.Move{Name: name, Version: o.Version, To: name + ".moved"})
		w.ok(err)
		head, err := w.other.Head(o.Name)
		w.ok(err)
		w.want(head.ServerSideEncryption == types.ServerSideEncryptionAwsKms, "%s has the encryption %q", o.Name, head.ServerSideEncryption)
		w.want(w.listed()[o.Name].VersionID == o.VersionID && w.stat(o.Name).VersionID == o.VersionID, "%s has several version IDs", o.Name)
	}
	w.holds("large.moved", large, "small.moved", "text")

	var key atomic.Value
	w.proxy.Observe(func(r *http.Request) { key.Store(r.Header.Get("X-Amz-Server-Side-Encryption-Aws-Kms-Key-Id")) })
	replaced := w.stat("small.moved")
	w.ok(errOf(bucket.Put(w.Context(), w.Bucket, bucket.Target{Name: replaced.Name, IfVersion: replaced.VersionID}, strings.NewReader(""), bucket.Content{})))
	w.want(key.Load() == replaced.KMSKey, "the new object was given the key %q", key.Load())
}

func TestTemporaryObjectsLeaveNoVersions(t *testing.T) {
	w := newWorld(t, s3test.Disguise{})
	w.ok(errOf(w.other.Client.PutBucketVersioning(w.Context(), &sdk.PutBucketVersioningInput{
		Bucket: &w.other.Name, VersioningConfiguration: &types.VersioningConfiguration{Status: types.BucketVersioningStatusEnabled},
	})))
	u, content := w.sendParts("temp")
	w.ok(errOf(u.Commit(w.Context(), bucket.Target{Name: "final"}, content)))
	u.Close(w.Context())
	all, err := w.other.Client.ListObjectVersions(w.Context(), &sdk.ListObjectVersionsInput{Bucket: &w.other.Name})
	w.ok(err)
	w.want(len(all.Versions) == 1 && len(all.DeleteMarkers) == 0 && aws.ToString(all.Versions[0].Key) == "final", "the versions are %+v", all)

	renewed, err := w.Patch(w.Context(), bucket.Patch{Ref: w.put(w.Temps().NewLockName(), "", nil).Ref(), Set: map[string]string{"k": "v"}})
	w.ok(err)
	w.ok(w.Delete(w.Context(), bucket.Ref{Name: renewed.Name, VersionID: renewed.VersionID, Disposable: true}))
	w.holds("final", large)
}
