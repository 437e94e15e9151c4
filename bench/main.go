// Command bench times Cistern, gcsfuse, rclone and the local disk side by side, on a simulated
// bucket. It prints the tables of docs/performance.md, which gives the method, and logs its progress to stderr.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/cistern-fs/cistern/internal/app/cli"
	"github.com/cistern-fs/cistern/internal/app/mount"
)

type options struct {
	rows                           *regexp.Regexp
	rounds                         int
	scale                          float64
	gcsfuse, rclone, s3fs, geesefs string
	python, device                 string
	chart, profiles                string
	waste, snapshot, fleet, gpu    bool
	writeBack, s3                  bool
}

// path returns the name under which a peer is run.
func (o options) path(peer program) string {
	return map[program]string{gcsfuse: o.gcsfuse, rclone: o.rclone, s3fs: o.s3fs, geesefs: o.geesefs}[peer]
}

// peers returns those that the run compares Cistern with.
func (o options) peers() []program {
	if o.s3 {
		return []program{rclone, s3fs, geesefs}
	}
	return []program{gcsfuse, rclone}
}

func main() {
	var err error
	switch args := os.Args; args[0] {
	case roleCistern:
		os.Exit(cli.Main(args, mount.Hooks{}))
	case roleLoad:
		runLoad(load(args[1]), job{path: args[2], files: must(strconv.Atoi(args[3])), written: must(strconv.Atoi(args[4]))})
	case roleIsolated:
		err = run(os.Stdout, parse(args[1:]))
	default:
		parse(os.Args[1:])
		err = isolate()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func parse(args []string) options {
	o := options{rows: regexp.MustCompile("")}
	flag.Func("run", "run only the rows whose names match this `regexp`, and the rows that fill their caches", func(text string) (err error) {
		o.rows, err = regexp.Compile(text)
		return err
	})
	flag.IntVar(&o.rounds, "rounds", 3, "how often to repeat everything that is timed")
	flag.Float64Var(&o.scale, "scale", 1, "multiply the size of models and of large writes, and the number of other files")
	flag.StringVar(&o.gcsfuse, "gcsfuse", "gcsfuse", "the `program`, which is left out if it is not installed")
	flag.StringVar(&o.rclone, "rclone", "rclone", "the `program`, which is left out if it is not installed")
	flag.StringVar(&o.s3fs, "s3fs", "s3fs", "the `program`, which is left out if it is not installed")
	flag.StringVar(&o.geesefs, "geesefs", "geesefs", "the `program`, which is left out if it is not installed")
	flag.BoolVar(&o.s3, "s3", false, "time mounts of S3 on MinIO, which must be installed, and nothing else")
	flag.StringVar(&o.python, "python", "python3", "the `program`, which needs torch, numpy and safetensors for -gpu")
	flag.StringVar(&o.device, "device", "cuda", "PyTorch's `device` for -gpu: cuda, cuda:N or cpu")
	flag.StringVar(&o.chart, "chart", "", "write a chart of the timed rows to this SVG `file`")
	flag.StringVar(&o.profiles, "profiles", "", "write Cistern's CPU, mutex and allocation profiles for each row to this `directory`")
	flag.BoolVar(&o.waste, "waste", false, "count what prefetching wastes, and time nothing")
	flag.BoolVar(&o.snapshot, "snapshot", false, "time a large snapshot, and nothing else")
	flag.BoolVar(&o.fleet, "fleet", false, "time a fleet cache, and nothing else")
	flag.BoolVar(&o.writeBack, "write-back", false, "time jobs that write many small files, and nothing else")
	flag.BoolVar(&o.gpu, "gpu", false, "time PyTorch jobs on a GPU, and nothing else")
	_ = flag.CommandLine.Parse(args) // Parse exits on an error.
	return o
}

func run(w io.Writer, o options) error {
	if o.rounds < 1 || o.scale <= 0 {
		return errors.New("-rounds and -scale must be positive")
	}
	if err := enableLoopback(); err != nil {
		return fmt.Errorf("enabling the loopback interface: %w", err)
	}
	machine := describeMachine()
	switch {
	case o.snapshot:
		return printSnapshotCosts(w, o.scale)
	case o.fleet:
		return printFleetTimes(w, o)
	case o.writeBack:
		return printTreeTimes(w, o)
	case o.s3:
		return report(w, o, machine, s3Scenarios, nil)
	case o.waste:
		return report(w, o, machine, nil, wasteCases)
	case o.gpu:
		device, err := describeDevice(o)
		if err != nil {
			return err
		}
		return report(w, o, machine+", with "+device, gpuScenarios, nil)
	}
	return report(w, o, machine, scenarios, wasteCases)
}

// report runs the selected rows, and prints their tables.
func report(w io.Writer, o options, machine string, timed []scenario, counted []wasteCase) error {
	start := time.Now()
	timed = selected(timed, o.rows)
	counted = slices.DeleteFunc(slices.Clone(counted), func(c wasteCase) bool { return !o.rows.MatchString(c.name) })
	if len(timed) == 0 && len(counted) == 0 {
		return fmt.Errorf("no row matches %q", o.rows)
	}
	if len(timed) > 0 {
		if err := printTimes(w, o, timed); err != nil {
			return err
		}
	}
	if len(counted) > 0 {
		if err := printWaste(w, counted); err != nil {
			return err
		}
		fmt.Fprintln(w)
	}
	fmt.Fprintf(w, "The run took %s minutes on %s.\n", rounded(time.Since(start).Minutes()), machine)
	return nil
}

// printTimes makes the tables and the chart from the same samples.
func printTimes(w io.Writer, o options, timed []scenario) error {
	entrants := installed(o, o.peers())
	var rows []*row
	for _, s := range timed {
		measured, err := s.scaled(o.scale).run(entrants, o)
		if err != nil {
			return err
		}
		rows = append(rows, measured...)
	}
	if o.s3 {
		printS3Comparison(w, rows)
		return nil
	}
	printComparison(w, rows)
	fmt.Fprintln(w)
	printSupervision(w, rows)
	fmt.Fprintln(w)
	if o.chart == "" {
		return nil
	}
	return os.WriteFile(o.chart, chart(rows), 0o644)
}
