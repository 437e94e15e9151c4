package namespace

import (
	"math"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/meta/index"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// walked is what a walk has reported, in order. A file is NAME, or NAME<VIA.
type walked struct {
	files, again, badLinks []string
	err                    error
}

// walk takes the mount to be at /mnt.
func (m *mount) walk(freshness Freshness, paths ...string) (got walked) {
	var mu sync.Mutex
	note := func(list *[]string, text string) {
		mu.Lock()
		defer mu.Unlock()
		*list = append(*list, text)
		slices.Sort(*list)
	}
	walk := m.ns.NewWalk(WalkOptions{
		Freshness: freshness, Purpose: index.ForUser,
		Reenter: func(outside string) (string, bool) {
			return strings.CutPrefix(strings.TrimPrefix(outside, ".."), "/mnt/")
		},
		Visit: func(f WalkedFile) error {
			list := &got.files
			if f.Again {
				list = &got.again
			}
			note(list, strings.TrimSuffix(f.Name+"<"+f.Via, "<"))
			return nil
		},
		OnBadLink: func(link string, _ error) { note(&got.badLinks, link) },
	})
	for i := 0; i < len(paths) && got.err == nil; i++ {
		got.err = walk.Path(m.ctx, paths[i])
	}
	return got
}

func (w *world) link(name, target string) {
	w.Helper()
	_, err := w.bucket.Put(w.Context(), bucket.Target{Name: name, Attrs: bucket.Attrs{Metadata: map[string]string{"gcsfuse_symlink_target": target}}}, strings.NewReader(""), bucket.Content{})
	w.ok(err)
}

func TestWalkFollowsSymlinksAsTheKernelWould(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		w.fill("blobs/a", "blobs/b", "blobs/c", "deep/x/f", "deep/y", "v1/plain", "up/f", "up/in/g")
		for name, target := range map[string]string{
			"v1/relative": "../blobs/a", "v1/twice": "relative", "v1/absolute": "/mnt/blobs/b", "v1/around": "../../mnt/blobs/c",
			"v1/dir": "../deep/x", "v1/dotdot": "dir/../y", "v1/self": ".",
			"v1/loop": "loop", "v1/dangling": "none", "v1/out": "/etc/passwd", "v1/above": "../../x", "v1/notdir": "plain/f",
			"latest": "v1", "up/in/parent": "..",
		} {
			w.link(name, target)
		}
		m := w.mount()
		for _, freshness := range []Freshness{Cached, Known, Present} {
			got := m.walk(freshness, "v1")
			w.ok(got.err)
			w.same("the files", strings.Join(got.files, " "),
				"blobs/a<v1/relative blobs/b<v1/absolute blobs/c<v1/around deep/x/f<v1/dir/f deep/y<v1/dotdot v1/plain")
			w.same("those reached again", strings.Join(got.again, " "), "blobs/a<v1/twice")
			if freshness != Known {
				w.same("the bad links", strings.Join(got.badLinks, " "), "v1/above v1/dangling v1/loop v1/notdir v1/out")
			}
		}
		w.same("a link in the middle", strings.Join(m.walk(Cached, "latest/dir/f", "deep/x").files, " "), "deep/x/f<latest/dir/f")
		w.same("a link to a parent", strings.Join(m.walk(Cached, "up/in").files, " "), "up/f<up/in/parent/f up/in/g")
		w.fails(m.walk(Cached, "v1/dangling").err, bucket.ErrNotFound)
		for _, path := range []string{"v1/loop", "v1/out", "v1/above"} {
			w.fails(m.walk(Cached, path).err, ErrBadLink)
		}
	})
}

func TestWalkCrossesTheBucketsOfADynamicMount(t *testing.T) {
	inWorld(t, func(w *world) {
		w.fill("f")
		w.link("d/link", "../../data2/f")
		m := w.mount(func(s *settings) { s.Bucket = "" })
		w.same("the files", strings.Join(m.walk(Present, "data/d").files, " "), "f<data/d/link")
		w.want(len(m.walk(Present, "").files) == 2, "the root does not stand for both buckets")
	})
}

func cachedForGood(s *settings) {
	s.caches.TTL, s.caches.NegativeTTL, s.caches.ListTTL = math.MaxInt64, math.MaxInt64, math.MaxInt64
}

func TestWalkOfThePresentBringsTheMountUpToDate(t *testing.T) {
	inBothLayouts(t, func(w *world) {
		w.fill("d/sub/changed", "d/sub/gone", "d/same", "blob", "other")
		w.link("d/link", "../blob")
		m := w.mount(cachedForGood, func(s *settings) { s.ReadOnly = true })
		for _, name := range []string{"d/sub/changed", "d/sub/gone", "blob", "other"} {
			m.stat(name)
		}
		same := m.node("d/same")
		m.lacks("d/sub/new")
		m.lacks("named")
		m.lists("d/sub", "changed", "gone")
		w.bucket.Remove("d/sub/gone")
		for _, name := range []string{"d/sub/changed", "d/sub/new", "blob", "named", "other"} {
			w.put(name, "a newer version")
		}

		w.same("the cached files", strings.Join(m.walk(Cached, "d/sub").files, " "), "d/sub/changed d/sub/gone")
		w.same("the present files", strings.Join(m.walk(Present, "d", "named").files, " "), "blob<d/link d/same d/sub/changed d/sub/new named")
		w.bucket.SetRule(func(r buckettest.Request) buckettest.Fate {
			if r.Method == buckettest.Read {
				return buckettest.Fate{}
			}
			return buckettest.Fate{Err: bucket.ErrUnavailable}
		})
		for _, name := range []string{"d/sub/changed", "d/sub/new", "blob", "named"} {
			m.reads(name, "a newer version")
		}
		m.lists("d/sub", "changed", "new")
		w.want(m.node("d/same") == same, "an unchanged file has a new node")
		w.want(m.stat("other").Size != int64(len("a newer version")), "a file outside the walk was asked about")

		w.fails(m.walk(Present, "").err, bucket.ErrUnavailable)
		m.reads("d/sub/new", "a newer version") // a walk in an outage takes nothing away
		w.bucket.SetRule(nil)
		m.lacks("d/sub/gone")
	})
}
