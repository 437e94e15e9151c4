package gcssim_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"hash/crc32"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

// The conformance suite in package gcs covers what Cistern's client asks for. This is the rest.

func start(t *testing.T) *gcssim.Server {
	t.Helper()
	s, err := gcssim.Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

func request(t *testing.T, method, url, body string) (status int, reply []byte) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	if err != nil {
		t.Error(err)
		return 0, nil
	}
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		t.Error(err)
		return 0, nil
	}
	reply, err = io.ReadAll(res.Body)
	if err := errors.Join(err, res.Body.Close()); err != nil {
		t.Error(err)
	}
	return res.StatusCode, reply
}

type page struct {
	Items         []struct{ Name, Size string }
	NextPageToken string
}

func list(t *testing.T, url string) (p page, names []string) {
	t.Helper()
	_, reply := request(t, http.MethodGet, url, "")
	if err := json.Unmarshal(reply, &p); err != nil {
		t.Fatal(err)
	}
	for _, item := range p.Items {
		names = append(names, item.Name)
	}
	return p, names
}

func TestSyntheticObjectLongerThanTheNoise(t *testing.T) {
	s := start(t)
	o := s.Bucket("data").PutSynthetic("f", 9<<20)
	_, got := request(t, http.MethodGet, "http://"+s.Host+"/data/f", "")
	if len(got) != 9<<20 || crc32.Checksum(got, crc32.MakeTable(crc32.Castagnoli)) != o.CRC32C || !bytes.Equal(got[1<<20:8<<20], o.Range(1<<20, 7<<20)) {
		t.Errorf("the %d bytes served are not the object's", len(got))
	}
	if stats := s.Take(); stats != (gcssim.Stats{Reads: 1, PeakReads: 1, Downloaded: 9 << 20}) {
		t.Errorf("got %+v", stats)
	}
}

func TestPages(t *testing.T) {
	s := start(t)
	b := s.Bucket("data")
	b.PageSize = 2
	for _, name := range []string{"d", "c", "b", "a"} {
		b.Put(name, nil)
	}
	url := s.Endpoint + "b/data/o?fields=nextPageToken,items(name)&startOffset=b"
	s.SetFaults(func(gcssim.Request) gcssim.Fault { return gcssim.EmptyPage })
	p, names := list(t, url)
	if len(names) > 0 || p.NextPageToken == "" {
		t.Fatalf("got %+v, want only a token", p)
	}
	s.SetFaults(nil)
	if p, names = list(t, url+"&pageToken="+p.NextPageToken); !slices.Equal(names, []string{"b", "c"}) || p.Items[0].Size != "" {
		t.Fatalf("got %+v", p)
	}
	if p, names = list(t, url+"&pageToken="+p.NextPageToken); !slices.Equal(names, []string{"d"}) || p.NextPageToken != "" {
		t.Errorf("got %+v", p)
	}
}

func TestPageSizes(t *testing.T) {
	s := start(t)
	for i := range 5001 {
		s.Bucket("data").Put(strconv.Itoa(i), nil)
	}
	for query, want := range map[string]int{"": 1000, "&maxResults=2000": 2000, "&maxResults=9000": 5000} {
		if _, names := list(t, s.Endpoint+"b/data/o?fields=items(name)"+query); len(names) != want {
			t.Errorf("%q: got %d names, want %d", query, len(names), want)
		}
	}
}

func TestFolderListingAndParents(t *testing.T) {
	s := start(t)
	s.HierarchicalBucket("data").Put("a/b/c/f", nil)
	url := s.Endpoint + "b/data/folders"
	if _, names := list(t, url); !slices.Equal(names, []string{"a/", "a/b/", "a/b/c/"}) {
		t.Errorf("got %q", names)
	}
	if _, names := list(t, url+"?prefix=a/&delimiter=/"); !slices.Equal(names, []string{"a/", "a/b/"}) {
		t.Errorf("got %q", names)
	}
	if status, _ := request(t, http.MethodPost, url, `{"name":"x/y/"}`); status != http.StatusNotFound {
		t.Errorf("a folder with no parent got %d", status)
	}
}

func TestRewriteReplacesGivenAttributes(t *testing.T) {
	s := start(t)
	b := s.Bucket("data")
	b.PutObject(gcssim.Object{Name: "a", CacheControl: "no-store"}, []byte("x"))
	request(t, http.MethodPost, s.Endpoint+"b/data/o/a/rewriteTo/b/data/o/kept", "")
	request(t, http.MethodPost, s.Endpoint+"b/data/o/a/copyTo/b/data/o/replaced", `{"contentType":"text/plain"}`)
	if kept, replaced := b.Get("kept"), b.Get("replaced"); kept.CacheControl == "" || replaced.CacheControl != "" || string(replaced.Bytes()) != "x" {
		t.Errorf("got %+v and %+v", kept, replaced)
	}
}

func TestRequesterPays(t *testing.T) {
	s := start(t)
	s.Bucket("data").RequesterPays = true
	for query, want := range map[string]int{"": http.StatusBadRequest, "?userProject=p": http.StatusOK} {
		if status, _ := request(t, http.MethodGet, s.Endpoint+"b/data/o"+query, ""); status != want {
			t.Errorf("%q: got %d, want %d", query, status, want)
		}
	}
}

func TestBlockedRuleHoldsOnlyItsRequest(t *testing.T) {
	s := start(t)
	s.Bucket("data").Put("f", nil)
	held, release, answer := make(chan gcssim.Request), make(chan struct{}), make(chan int)
	s.SetFaults(func(r gcssim.Request) gcssim.Fault {
		held <- r
		<-release
		return gcssim.Throttled
	})
	go func() {
		status, _ := request(t, http.MethodDelete, s.Endpoint+"b/data/o/f", "")
		answer <- status
	}()
	want := gcssim.Request{Kind: gcssim.Write, Method: http.MethodDelete, Bucket: "data", Object: "f", Path: "/storage/v1/b/data/o/f"}
	if got := <-held; got != want || s.Take().Writes != 1 {
		t.Errorf("got %+v", got)
	}
	s.SetFaults(nil)
	other, _ := request(t, http.MethodGet, s.Endpoint+"b/data/o/f", "")
	close(release)
	if status := <-answer; status != http.StatusTooManyRequests || other != http.StatusOK {
		t.Errorf("the held request got %d and the other %d", status, other)
	}
}
