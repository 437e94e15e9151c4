// Command bench times Cistern, gcsfuse, rclone and the local disk side by side, on a simulated
// bucket. docs/performance.md gives the method.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/app/cli"
	"github.com/cistern-fs/cistern/internal/app/mount"
)

const self = "/proc/self/exe"

// The command starts itself again in these roles, and passes the role as argv[0].
const (
	roleCistern  = "cistern"
	roleLoad     = "load"
	roleIsolated = "isolated"
)

type options struct {
	steps                  *regexp.Regexp
	rounds                 int
	scale                  float64
	gcsfuse, rclone        string
	chart, profiles        string
	waste, snapshot, fleet bool
}

func main() {
	var err error
	switch args := os.Args; args[0] {
	case roleCistern:
		os.Exit(cli.Main(args, mount.Hooks{}))
	case roleLoad:
		runLoad(load(args[1]), job{path: args[2], files: must(strconv.Atoi(args[3]))})
	case roleIsolated:
		err = run(parse(args[1:]))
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
	o := options{steps: regexp.MustCompile("")}
	flag.Func("run", "time only the scenarios that have a row whose name matches this `regexp`", func(text string) (err error) {
		o.steps, err = regexp.Compile(text)
		return err
	})
	flag.IntVar(&o.rounds, "rounds", 3, "how often to repeat everything")
	flag.Float64Var(&o.scale, "scale", 1, "multiply the number of files, or a single file's size")
	flag.StringVar(&o.gcsfuse, "gcsfuse", "gcsfuse", "the `program`, which is left out if it is not installed")
	flag.StringVar(&o.rclone, "rclone", "rclone", "the `program`, which is left out if it is not installed")
	flag.StringVar(&o.chart, "chart", "", "write a chart to this SVG `file`")
	flag.StringVar(&o.profiles, "profiles", "", "write Cistern's CPU, mutex and allocation profiles for each row to this `directory`")
	flag.BoolVar(&o.waste, "waste", false, "count what prefetching wastes, and time nothing")
	flag.BoolVar(&o.snapshot, "snapshot", false, "time a large snapshot, and nothing else")
	flag.BoolVar(&o.fleet, "fleet", false, "time a fleet cache, and nothing else")
	_ = flag.CommandLine.Parse(args) // Parse exits on an error.
	return o
}

// isolate runs the benchmark with loopback as its only network, so that no program can reach a real service.
func isolate() error {
	if os.Geteuid() != 0 {
		return errors.New("run it as root, which passthrough and a network namespace need")
	}
	cmd := again(roleIsolated, os.Args[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: syscall.SIGTERM}
	return cmd.Run()
}

func again(role string, args ...string) *exec.Cmd {
	return &exec.Cmd{Path: self, Args: append([]string{role}, args...)}
}

func enableLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, _ := unix.NewIfreq("lo")
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}

func run(o options) error {
	if err := enableLoopback(); err != nil {
		return fmt.Errorf("enabling the loopback interface: %w", err)
	}
	if o.waste {
		return printWaste(os.Stdout)
	}
	if o.snapshot {
		return printSnapshotCosts(os.Stdout, o.scale)
	}
	if o.fleet {
		return printFleetTimes(os.Stdout, o)
	}
	contenders := installed(o)
	var rows []*row
	for _, s := range scenarios {
		if s.matches(o.steps) {
			measured, err := s.scaled(o.scale).run(contenders, o)
			if err != nil {
				return err
			}
			rows = append(rows, measured...)
		}
	}
	printTable(os.Stdout, rows)
	if o.chart == "" {
		return nil
	}
	return os.WriteFile(o.chart, chart(rows), 0o644)
}
