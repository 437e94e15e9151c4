package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/cistern-fs/cistern/internal/data/fleet"
	"github.com/cistern-fs/cistern/internal/sim/fleetsim"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const (
	fleetMounts, fleetNodes = 8, 3
	cappedRate              = 125e6 // 1 Gbit/s
	witnessName             = "witness"
)

// fleetKind says whether the mounts read through a fleet cache, and how its nodes check access.
type fleetKind int

const (
	noFleet          fleetKind = iota
	unchecked                  // The nodes use no access checks and no TLS.
	checkedByObject            // The nodes use TLS, and check access to each object.
	checkedByWitness           // The nodes use TLS, and check one witness for the whole bucket.
)

// fleetCase is one row. Every mount is new, and has a cache directory of its own.
type fleetCase struct {
	title     string
	contender contender
	kind      fleetKind
	killNode  bool // One node is killed when a third of the data has been sent.
}

// fleetTrial runs one load on several mounts at the same time.
type fleetTrial struct {
	scenario
	opts      options
	load      load
	mounts    int
	totalRate float64
	prefilled bool
	cases     []fleetCase
}

func printFleetTimes(w io.Writer, o options) error {
	ours := contender{program: cistern}
	serving := fleetTrial{opts: o, scenario: scenario{dataset: model}, load: inOrder, mounts: fleetMounts, totalRate: cappedRate, cases: []fleetCase{
		{title: "Model: empty fleet cache, no access checks or TLS", contender: ours, kind: unchecked},
		{title: "Model: empty fleet cache, default access checks and TLS", contender: ours, kind: checkedByObject},
		{title: "Model: one node killed during the load, no access checks or TLS", contender: ours, kind: unchecked, killNode: true},
	}}
	for _, c := range installed(o, o.peers()) {
		if c.program == gcsfuse && (c.tuning == plain || c.tuning == direct) { // The bucket's rate limits gcsfuse, so other flags change nothing.
			serving.cases = append(serving.cases, fleetCase{title: "Model: " + c.String(), contender: c})
		}
	}
	epoch := fleetTrial{opts: o, scenario: scenario{dataset: dataset{samples, 10_000, 32 << 10}}, load: shuffled8, mounts: 1, prefilled: true, cases: []fleetCase{
		{title: "Small files: no fleet cache", contender: ours},
		{title: "Small files: filled fleet cache, no access checks or TLS", contender: ours, kind: unchecked},
		{title: "Small files: filled fleet cache, default access checks and TLS", contender: ours, kind: checkedByObject},
		{title: "Small files: filled fleet cache, a witness and TLS", contender: ours, kind: checkedByWitness},
	}}
	printHeader(w, "Workload", "Seconds", "GiB from the bucket", "Requests to the bucket")
	for _, t := range []fleetTrial{serving, epoch} {
		t.scenario = t.scaled(o.scale)
		t.cases = slices.DeleteFunc(t.cases, func(c fleetCase) bool { return !o.rows.MatchString(c.title) })
		err := t.print(w, o.rounds)
		if err != nil {
			return err
		}
	}
	return nil
}

func (t *fleetTrial) print(w io.Writer, rounds int) error {
	server, err := startService(overHTTP)
	if err != nil {
		return err
	}
	defer server.Close()
	t.fill(server.bucket)
	server.bucket.Put(witnessName, nil)
	shape := gcssim.Regional
	shape.TotalRate = t.totalRate
	server.SetShape(shape)
	times, most := make([][]float64, len(t.cases)), make([]gcssim.Stats, len(t.cases))
	for range rounds {
		for i, c := range t.cases {
			seconds, traffic, err := t.time(server, c)
			if err != nil {
				return fmt.Errorf("%s: %w", c.title, err)
			}
			fmt.Fprintf(os.Stderr, "%-64s %8.3f s  %v\n", c.title, seconds, traffic)
			times[i] = append(times[i], seconds)
			if traffic.Downloaded >= most[i].Downloaded {
				most[i] = traffic
			}
		}
	}
	for i, c := range t.cases {
		slices.Sort(times[i])
		fmt.Fprintf(w, "| %s | %s | %.2f | %d |\n", c.title, spread(times[i]), float64(most[i].Downloaded)/(1<<30), most[i].Requests())
	}
	return nil
}

func (t *fleetTrial) time(server *service, c fleetCase) (seconds float64, traffic gcssim.Stats, err error) {
	scratch, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return 0, traffic, err
	}
	defer os.RemoveAll(scratch)
	s := t.scenario
	var nodes []*fleetsim.Node
	if c.kind != noFleet {
		nodes, s.cisternFlags, err = startFleet(server, c.kind, scratch)
	}
	for _, node := range nodes {
		defer node.Kill()
	}
	if err == nil && t.prefilled && c.kind != noFleet {
		err = fillFleet(server, s, scratch)
	}
	var mounts []*mounted
	for i := 0; i < t.mounts && err == nil; i++ {
		var m *mounted
		m, err = c.contender.mount(s, server, t.opts, filepath.Join(scratch, fmt.Sprint("mnt", i)))
		if err == nil {
			defer m.Close()
			mounts = append(mounts, m)
		}
	}
	if err != nil {
		return 0, traffic, err
	}
	syscall.Sync()
	touchMemory((2*t.mounts + 1) * int(t.amount(t.load))) // Each mount has one copy in its file cache and one in its page cache.
	server.Settle()
	if c.killNode {
		defer time.AfterFunc(time.Duration(float64(t.size)/t.totalRate/3*float64(time.Second)), nodes[0].Kill).Stop()
	}
	seconds, err = t.loadOnAll(mounts)
	return seconds, server.Settle(), err
}

// loadOnAll returns the time of the slowest mount.
func (t *fleetTrial) loadOnAll(mounts []*mounted) (float64, error) {
	times, errs := make([]float64, len(mounts)), make([]error, len(mounts))
	var loading sync.WaitGroup
	for i, m := range mounts {
		loading.Go(func() { times[i], errs[i] = (&trial{scenario: t.scenario}).timeLoad(t.load, m.Dir) })
	}
	loading.Wait()
	return slices.Max(times), errors.Join(errs...)
}

// startFleet returns the nodes that have started, even when it also returns an error.
func startFleet(server *service, kind fleetKind, scratch string) (nodes []*fleetsim.Node, flags []string, err error) {
	config, scheme := fleet.NodeConfig{MaxSizeMB: 4 << 10, Buckets: []string{bucketName}, Endpoint: server.Endpoint}, "http://"
	if kind == checkedByWitness {
		config.Witnesses = []fleet.Witness{{Bucket: bucketName, Name: witnessName}}
	}
	if kind != unchecked {
		config.AccessChecks, scheme = true, "https://"
		config.CertFile, config.KeyFile, err = fleetsim.WriteCertificate(scratch)
	}
	var urls []string
	for i := 0; i < fleetNodes && err == nil; i++ {
		var node *fleetsim.Node
		node, err = fleetsim.StartConfigured(filepath.Join(scratch, fmt.Sprint("node", i)), config)
		if err == nil {
			nodes, urls = append(nodes, node), append(urls, scheme+node.Address)
		}
	}
	return nodes, []string{"--fleet-cache=" + strings.Join(urls, ","), "--fleet-cache-ca-file=" + config.CertFile}, err
}

// fillFleet reads all data through the nodes. It then removes their cached access checks, which another machine could not use.
func fillFleet(server *service, s scenario, scratch string) error {
	s.noCache = true
	dir := filepath.Join(scratch, "filler")
	m, err := contender{program: cistern}.mount(s, server, options{}, dir)
	if err != nil {
		return err
	}
	defer m.Close()
	out, err := again(roleCistern, "warm", dir).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	checks, _ := filepath.Glob(filepath.Join(scratch, "node*", "checks", "*", "*", "*"))
	for _, path := range checks {
		err = errors.Join(err, os.Remove(path))
	}
	return err
}
