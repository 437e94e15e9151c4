package config

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

func TestNormalizeArgs(t *testing.T) {
	for in, want := range map[string]string{
		"-implicit-dirs -uid=5 b m":         "--implicit-dirs --uid=5 b m",
		"-only-dir -foreground -gid -1":     "--only-dir -foreground --gid -1",
		"--app-name -- -foreground":         "--app-name -- --foreground",
		"-o -uid -oro,nodev -o=ro -h - -12": "-o -uid -oro,nodev -o=ro -h - -12",
		"-foreground -- -foreground":        "--foreground -- -foreground",
		"status -json":                      "status --json",
		"warm --from-file -list":            "warm --from-file -list",
	} {
		if got := strings.Join(NormalizeArgs(strings.Fields(in)), " "); got != want {
			t.Errorf("%s: got %s, want %s", in, got, want)
		}
	}
}

func TestFlagErrorSearchesGivenSet(t *testing.T) {
	set := pflag.NewFlagSet("status", pflag.ContinueOnError)
	set.Bool("json", false, "")
	wantError(t, FlagError(set.Parse([]string{"--jsno"}), set), "did you mean --json?")
}

func TestMountHelperArgs(t *testing.T) {
	for in, want := range map[string]string{
		"b /m":                              "-- b /m",
		"/root/b /m -n -sv -t fuse.cistern": "-- b /m",
		"-o ro gs://b/ /m -o allow_other":   "-o ro -o allow_other -- gs://b/ /m",
		"b /m -o implicit_dirs,enable-hns=false,debug_fuse": "--implicit-dirs=true --enable-hns=false --debug_fuse=true -- b /m",
		"b /m -o config_file=/c.yaml,uid=5,o=noexec":        "--config-file=/c.yaml --uid=5 --o=noexec -- b /m",
		`b /m -o only_dir="a,b=c",app_name=ann's,,`:         "--only-dir=a,b=c --app-name=ann's -- b /m",
		`b /m -o "ro,only_dir='a,b'"`:                       "-o ro --only-dir=a,b -- b /m",
		`b /m -o context="u:r:t:s0:c1,c2"`:                  `-o context="u:r:t:s0:c1,c2" -- b /m`,

		"_ /m -o rw,user,user=ann,nouser,users,auto,noauto,_netdev,no_netdev,nofail,defaults,x-systemd.automount,X-mount.mkdir,comment=c": "-- _ /m",
	} {
		args, err := MountHelperArgs(strings.Fields(in))
		if got := strings.Join(args, " "); err != nil || got != want {
			t.Errorf("%s: got %s, %v; want %s", in, got, err, want)
		}
		if !strings.Contains(in, "config_file") {
			mustLoad(t, args...)
		}
	}
}

func TestBadMountHelperArgs(t *testing.T) {
	for in, want := range map[string]string{
		"b":                   "a bucket and a mount point",
		"b /m extra":          "a bucket and a mount point",
		"b /m -o":             "needs an argument",
		"b /m -N 1":           "usage:",
		"--help":              "usage:",
		"b /m -o cache_dir":   "write cache_dir=VALUE",
		`b /m -o only_dir="a`: "quote is not closed",
	} {
		_, err := MountHelperArgs(strings.Fields(in))
		wantError(t, err, want)
	}
}

func TestFakeMount(t *testing.T) {
	if args, err := MountHelperArgs([]string{"b", "/m", "-f"}); !errors.Is(err, ErrFakeMount) || len(args) != 3 {
		t.Errorf("got %q, %v", args, err)
	}
}

func TestParseBucket(t *testing.T) {
	for in, want := range map[string]string{"": "", "_": "", "b": "b", "my_data.example-1": "my_data.example-1", "gs://data/": "data", "data/": "data"} {
		if got, err := ParseBucket(in); err != nil || got != want {
			t.Errorf("%q: got %q, %v; want %q", in, got, err, want)
		}
	}
	for _, in := range []string{"gs://", "Data", "-a", "a b", "a\n", "..", "/mnt/a", "s3://data", strings.Repeat("a", 223)} {
		_, err := ParseBucket(in)
		wantError(t, err, "not a bucket name")
	}
	_, err := ParseBucket("gs://data/a/b/")
	wantError(t, err, `mount data with --only-dir="a/b"`)
}

func FuzzNormalizeArgs(f *testing.F) {
	f.Add("-implicit-dirs -o ro -only-dir -x --json -watch -- -uid")
	f.Add("- -= --= ---a -oro -é")
	f.Fuzz(func(t *testing.T, line string) {
		in := strings.Split(line, " ")
		out := NormalizeArgs(in)
		for i := range in {
			if out[i] != in[i] && (out[i] != "-"+in[i] || strings.HasPrefix(in[i], "--")) {
				t.Fatalf("%q became %q", in[i], out[i])
			}
		}
		if again := NormalizeArgs(out); !slices.Equal(again, out) {
			t.Errorf("%q became %q, and then %q", in, out, again)
		}
	})
}

func FuzzMountHelperArgs(f *testing.F) {
	f.Add("rw,implicit_dirs,uid=5,x-systemd.automount,allow_other")
	f.Add(`"ro,only_dir='a,b'",context="a,b",--,o=`)
	f.Fuzz(func(t *testing.T, options string) {
		args, err := MountHelperArgs([]string{"b", "/m", "-o", options})
		if err != nil {
			return
		}
		// Whatever the options, they stay flags and displace neither operand.
		flags := NewFlags()
		if err := flags.Set().Parse(NormalizeArgs(args)); err != nil || !slices.Equal(flags.Set().Args(), []string{"b", "/m"}) {
			t.Fatalf("%q: operands %q, error %v", args, flags.Set().Args(), err)
		}
		_, _ = parseMountOptions(flags.values[mountOptionsFlag].String())
	})
}

func TestSourceOnS3(t *testing.T) {
	for arg, want := range map[string]Source{
		"s3://data": {"s3:data", ""}, "S3://data/": {"s3:data", ""}, "s3:data": {"s3:data", ""}, "s3://data/a/b": {"s3:data", "a/b/"}, "data": {"data", ""},
	} {
		got, err := ParseSource(arg)
		again, _ := ParseSource(got.String())
		if got != want || again != want || err != nil {
			t.Errorf("%q gives %+v, %v", arg, got, err)
		}
	}
	for _, arg := range []string{"s3://", "s3:", "s3://Data", "s3://data/a\nb"} {
		if got, err := ParseSource(arg); err == nil {
			t.Errorf("%q gives %+v", arg, got)
		}
	}
}
