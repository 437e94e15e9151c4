package readpath

import (
	"strings"
	"syscall"
	"testing"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
	"github.com/cistern-fs/cistern/internal/data/filetype"
)

const (
	small = diskcache.SmallSize
	large = 1 << 30
)

// setup is a read-only mount with default options on a kernel that can do everything, until it is changed.
type setup struct {
	Settings
	Kernel
}

type change func(*setup)

func choose(changes ...change) Policy {
	s := setup{
		Settings{Want: Auto, ReadOnly: true, WritablePassthroughFrom: 64 << 20},
		Kernel{Passthrough: true, NoOpen: true, DirectMmap: true, Privileged: true, Release: "6.19.0", AvoidReclaim: no},
	}
	for _, c := range changes {
		c(&s)
	}
	return Choose(s.Settings, s.Kernel)
}

func yes() bool { return true }
func no() bool  { return false }

func want(p Path) change    { return func(s *setup) { s.Want = p } }
func writable(s *setup)     { s.ReadOnly = false }
func unprivileged(s *setup) { s.Privileged = false }
func sidecar(s *setup)      { s.ReadOnly, s.Privileged, s.MountedByParent = false, false, true }
func deadlocking(s *setup)  { s.Release = "6.8.0" }
func checkAtOpen(s *setup)  { s.CheckAtOpen = true }
func directReads(s *setup)  { s.DirectReads = true }
func noDirectMmap(s *setup) { s.DirectMmap = false }

// openSmall returns the policy after count opens of small, cached files.
func openSmall(p Policy, count int) Policy {
	if countSmall(new(Tally), p, count) {
		return p.WithoutOpens()
	}
	return p
}

// countSmall reports whether the last of count opens of small, cached files favours no-open.
func countSmall(t *Tally, p Policy, count int) (favoursNoOpen bool) {
	for range count {
		favoursNoOpen = t.Opened(p, small, true)
	}
	return favoursNoOpen
}

func TestChoose(t *testing.T) {
	for _, c := range []struct {
		name    string
		changes []change
		path    Path
		reason  string
		later   Path // once the mount has proved read-only, and many small files have been opened
	}{
		{"read-only", nil, Passthrough, "straight from the cache", NoOpen},
		{"writable", []change{writable}, Passthrough, "straight from the cache", Passthrough},
		{"every open is checked", []change{checkAtOpen}, Passthrough, "straight from the cache", Passthrough},
		{"no file cache", []change{func(s *setup) { s.NoPassthrough = "no cache" }}, NoOpen, "no cache", NoOpen},
		{"old kernel", []change{func(s *setup) { s.Passthrough = false }}, NoOpen, "Linux 6.9", NoOpen},
		{"unprivileged", []change{unprivileged}, NoOpen, "CAP_SYS_ADMIN", NoOpen},
		{"unprivileged and writable", []change{unprivileged, writable}, PageCache, "CAP_SYS_ADMIN, and no-open needs -o ro", PageCache},
		{"unprivileged, checked opens", []change{unprivileged, checkAtOpen}, PageCache, "--strong-consistency-on-open", PageCache},
		{"unprivileged, loads stop", []change{unprivileged, func(s *setup) { s.StopLoadAtClose = true }}, PageCache, "every close", PageCache},
		{"unprivileged, direct reads", []change{unprivileged, directReads}, PageCache, "--experimental-o-direct", PageCache},
		{"direct reads are ignored", []change{unprivileged, directReads, noDirectMmap}, NoOpen, "CAP_SYS_ADMIN", NoOpen},
		{"kernel lacks no-open", []change{unprivileged, func(s *setup) { s.NoOpen = false }}, PageCache, "by itself", PageCache},
		{"kernel could deadlock", []change{unprivileged, deadlocking}, PageCache, "deadlock Linux 6.8.0", PageCache},
		{"deadlock is avoided", []change{unprivileged, deadlocking, func(s *setup) { s.AvoidReclaim = yes }}, NoOpen, "CAP_SYS_ADMIN", NoOpen},
		{"user accepts the deadlock", []change{deadlocking, want(NoOpen)}, NoOpen, "asks for it", NoOpen},
		{"user wants the page cache", []change{want(PageCache)}, PageCache, "asks for it", PageCache},
		{"user wants passthrough", []change{want(Passthrough)}, Passthrough, "asks for it", Passthrough},
		{"passthrough is wanted in vain", []change{want(Passthrough), unprivileged}, NoOpen, "CAP_SYS_ADMIN", NoOpen},
		{"no-open is wanted in vain", []change{want(NoOpen), writable}, Passthrough, "straight from the cache", Passthrough},
		{"earlier server ended opens", []change{want(PageCache), func(s *setup) { s.OpensEnded = true }}, NoOpen, "earlier server", NoOpen},
		{"sidecar", []change{sidecar}, PageCache, "-o ro", NoOpen},
		{"sidecar wants the page cache", []change{sidecar, want(PageCache)}, PageCache, "asks for it", PageCache},
		{"sidecar wants passthrough", []change{sidecar, want(Passthrough)}, PageCache, "-o ro", PageCache},
		{"sidecar checks opens", []change{sidecar, checkAtOpen}, PageCache, "-o ro", PageCache},
		{"sidecar could deadlock", []change{sidecar, deadlocking}, PageCache, "deadlock", PageCache},
	} {
		p := choose(c.changes...)
		if p.Path != c.path || !strings.Contains(p.Reason, c.reason) {
			t.Errorf("%s: chose %s because %q, want %s because of %q", c.name, p.Path, p.Reason, c.path, c.reason)
		}
		if p = openSmall(p.CheckReadOnly(yes), smallOpensForNoOpen); p.Path != c.later {
			t.Errorf("%s: later uses %s, want %s", c.name, p.Path, c.later)
		}
	}
}

func TestWritableSidecarKeepsItsOpens(t *testing.T) {
	if p := choose(sidecar).CheckReadOnly(no); p.Path != PageCache {
		t.Errorf("the path is %s", p.Path)
	}
}

func TestDirectIONeedsAKernelThatCanMapIt(t *testing.T) {
	if choose().DirectIO || !choose(directReads).DirectIO || choose(directReads, noDirectMmap).DirectIO {
		t.Error("direct I/O is to be used exactly when it is asked for and can be mapped")
	}
}

func TestOnlyUnfixedKernelsNeedProtectionFromReclaim(t *testing.T) {
	for release, fixed := range map[string]bool{
		"5.15.0-130-generic": false, "6.6.119+": false, "6.6.120+": true, "6.8.0-51-generic": false, "6.12.63": false, "6.12.64-1-lts": true,
		"6.17.9": false, "6.18.2": false, "6.18.3": true, "6.19-rc1": true, "7.3.0": true, "": false,
	} {
		asked := false
		p := choose(unprivileged, func(s *setup) {
			s.Release = release
			s.AvoidReclaim = func() bool {
				asked = true
				return false
			}
		})
		if asked == fixed || (p.Path == NoOpen) != fixed {
			t.Errorf("%q: asked for protection: %v; chose %s", release, asked, p.Path)
		}
	}
}

func TestNoOpenWaitsUntilItWouldHaveSavedMore(t *testing.T) {
	p := choose()
	almost, afterLarge := func() *Tally {
		tally := new(Tally)
		countSmall(tally, p, smallOpensForNoOpen-1)
		return tally
	}, func() *Tally {
		tally := new(Tally)
		tally.Opened(p, large, true)
		return tally
	}
	for name, c := range map[string]struct{ got, want bool }{
		"too few opens":                 {countSmall(new(Tally), p, smallOpensForNoOpen-1), false},
		"enough opens":                  {countSmall(almost(), p, 1), true},
		"the last file is not cached":   {almost().Opened(p, small, false), false},
		"a large file has saved more":   {countSmall(afterLarge(), p, large/bytesPerOpen-1), false},
		"small files have caught up":    {countSmall(afterLarge(), p, large/bytesPerOpen), true},
		"the kernel has refused a file": {countSmall(almost(), p.Refused(syscall.ELOOP), 1), false},
	} {
		if c.got != c.want {
			t.Errorf("%s: no-open is favoured: %t", name, c.got)
		}
	}
}

func TestWhichFilesArePassedThrough(t *testing.T) {
	for _, c := range []struct {
		changes []change
		size    int64
		kind    filetype.Type
		want    bool
	}{
		{nil, small, filetype.Weights, false},
		{nil, small + 1, filetype.Other, true},
		{nil, large, filetype.Indexed, true},
		{nil, large, filetype.Log, false},
		{[]change{want(PageCache)}, large, filetype.Weights, false},
		{[]change{writable}, 64 << 20, filetype.Weights, true},
		{[]change{writable}, 64<<20 - 1, filetype.Weights, false},
		{[]change{writable}, large, filetype.Other, false},
		{[]change{writable}, large, filetype.Indexed, false},
		{[]change{writable, func(s *setup) { s.WritablePassthroughFrom = 0 }}, small, filetype.Weights, false},
	} {
		p := choose(c.changes...)
		if got := p.MayPassThrough(c.size) && p.Suits(c.kind); got != c.want {
			t.Errorf("%d bytes of type %d under %+v: got %v", c.size, c.kind, p, got)
		}
	}
}
