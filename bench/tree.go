package main

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const (
	treeFiles, treeFileBytes, treeDirFiles = 10_000, 4 << 10, 50
	// gcsfuse stores about twenty files a second, so it gets a tree of this share of the files.
	gcsfuseShare = 50
	backlogFiles = 100_000
)

// treeJob fills the directory $2/tree from the sources under $1.
type treeJob struct{ name, script string }

var treeJobs = []treeJob{
	{"`tar -x`", `tar -C "$2" -xf "$1/tree.tar" --no-same-owner`},
	{"`rsync -a`", `rsync -a --no-owner --no-group --exclude=.git "$1/tree" "$2"`},
	{"`git clone`", `git clone -q --template= "file://$1/tree" "$2/tree"`},
}

// sourceTree is a directory of small files, with a git repository in it and an archive beside it.
type sourceTree struct {
	dir   string
	names []string // as the bucket is to have them
}

func makeSourceTree(parent string, files int) (*sourceTree, error) {
	t := &sourceTree{dir: filepath.Join(parent, fmt.Sprint("source", files))}
	random, content := rand.NewChaCha8([32]byte{}), make([]byte, treeFileBytes)
	for i := range files {
		t.names = append(t.names, fmt.Sprintf("tree/d%04d/f%06d.bin", i/treeDirFiles, i))
		path := filepath.Join(t.dir, t.names[i])
		_, _ = random.Read(content)
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644))
		if err != nil {
			return nil, err
		}
	}
	return t, t.run(`tar -C "$1" -cf "$1/tree.tar" tree`, "")
}

func (t *sourceTree) commit() error {
	return t.run(`cd "$1/tree"; git init -q; git add .; git -c user.name=bench -c user.email=bench@example.invalid -c gc.auto=0 commit -qm tree; git repack -adq`, "")
}

func (t *sourceTree) run(script, into string) error {
	out, err := exec.Command("sh", "-ec", script, "sh", t.dir, into).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w: %.500s", err, out)
	}
	return nil
}

// treeSample is one run of a job.
type treeSample struct {
	returned, stored time.Duration // since its start
	usage
	traffic gcssim.Stats
}

// timeTree runs a job on a new mount of an empty bucket, until the bucket has every file. With an outage, the bucket takes no change until the job has returned.
func timeTree(p program, job treeJob, tree *sourceTree, o options, outage bool) (s treeSample, err error) {
	scratch, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return s, err
	}
	defer os.RemoveAll(scratch)
	syscall.Sync()
	if p == disk {
		start := time.Now()
		err = tree.run(job.script, scratch)
		s.returned = time.Since(start)
		syscall.Sync()
		s.stored = time.Since(start)
		return s, err
	}
	service, err := startService(overHTTP)
	if err != nil {
		return s, err
	}
	defer service.Close()
	m, err := contender{p, writingBack}.mount(scenario{noCache: p != rclone, writable: true}, service, o, filepath.Join(scratch, "mnt"))
	if err != nil {
		return s, err
	}
	defer m.Close()
	defer time.AfterFunc(stepTimeout, m.Kill).Stop()
	if p == cistern && o.profiles != "" {
		wait := writeProfiles(m.Process, filepath.Join(o.profiles, fileName(job.name)))
		defer func() { err = errors.Join(err, wait()) }()
	}
	if outage {
		service.SetFaults(refuseChanges)
	}
	start := time.Now()
	err = tree.run(job.script, m.Dir)
	s.returned = time.Since(start)
	service.SetFaults(nil)
	if err == nil && p == cistern {
		err = again(roleCistern, "flush", m.Dir).Run()
	}
	for missing := tree.names; err == nil && len(missing) > 0; {
		switch {
		case service.bucket.Get(missing[0]) != nil:
			missing = missing[1:]
		case p != rclone || time.Since(start) > stepTimeout: // Only rclone has no way to wait for its uploads.
			err = fmt.Errorf("the bucket lacks %s", missing[0])
		default:
			time.Sleep(10 * time.Millisecond)
		}
	}
	s.stored, s.usage, s.traffic = time.Since(start), m.Usage(), service.Take()
	return s, err
}

func refuseChanges(r gcssim.Request) gcssim.Fault {
	if r.Kind == gcssim.Write {
		return gcssim.Unavailable
	}
	return gcssim.None
}

// printTreeTimes prints the tables for --write-back.
func printTreeTimes(w io.Writer, o options) error {
	scratch, err := os.MkdirTemp("", "cistern-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	files := max(int(treeFiles*o.scale), gcsfuseShare)
	trees := map[int]*sourceTree{}
	for _, n := range []int{files, files / gcsfuseShare} {
		trees[n], err = makeSourceTree(scratch, n)
		if err == nil {
			err = trees[n].commit()
		}
		if err != nil {
			return err
		}
	}
	printHeader(w, "Job", "Program", "Files", "Until the job ends, s", "Until all is stored, s", "Files a second", "Requests a file", "Peak MiB")
	for _, job := range treeJobs {
		for _, p := range []program{cistern, rclone, gcsfuse, disk} {
			tree := trees[files]
			if p == gcsfuse {
				tree = trees[files/gcsfuseShare]
			}
			if _, missing := exec.LookPath(o.path(p)); o.rows.MatchString(job.name) && (!p.isPeer() || missing == nil) {
				err = errors.Join(err, printTreeRow(w, p, job, tree, o, false))
			}
		}
	}
	backlog := treeJob{"`tar -x` in an outage", treeJobs[0].script}
	if err != nil || !o.rows.MatchString(backlog.name) {
		return err
	}
	large, err := makeSourceTree(scratch, max(int(backlogFiles*o.scale), 1))
	if err != nil {
		return err
	}
	return errors.Join(printTreeRow(w, cistern, backlog, trees[files], o, true), printTreeRow(w, cistern, backlog, large, o, true))
}

func printTreeRow(w io.Writer, p program, job treeJob, tree *sourceTree, o options, outage bool) error {
	var returned, stored, requests, peak spread
	files := float64(len(tree.names))
	for range o.rounds {
		s, err := timeTree(p, job, tree, o, outage)
		if err != nil && p.isPeer() {
			fmt.Fprintln(os.Stderr, p, "failed:", err)
			printCells(w, job.name, string(p), fmt.Sprint(files), "failed", "", "", "", "")
			return nil
		}
		if err != nil {
			return fmt.Errorf("%s on %s: %w", job.name, p, err)
		}
		fmt.Fprintf(os.Stderr, "%s %s: %v, %v, %.2f CPU s, %v\n", job.name, p, s.returned, s.stored, s.cpu.Seconds(), s.traffic)
		returned, stored = append(returned, s.returned.Seconds()), append(stored, s.stored.Seconds())
		requests, peak = append(requests, float64(s.traffic.Requests())/files), append(peak, s.peakMiB)
	}
	for _, figures := range []spread{returned, stored, requests, peak} {
		slices.Sort(figures)
	}
	cells := []string{job.name, string(p), fmt.Sprint(files), returned.String(), stored.String(), rounded(files / stored.median()), "", ""}
	if p != disk {
		cells[6], cells[7] = rounded(requests.median()), fmt.Sprintf("%.0f", peak.median())
	}
	printCells(w, cells...)
	return nil
}
