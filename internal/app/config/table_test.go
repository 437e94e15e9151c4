package config

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

var update = flag.Bool("update", false, "rewrite docs/configuration.md")

type gcsfuseOption struct{ flag, key, def, kind string }

func gcsfuseOptions(t *testing.T) []gcsfuseOption {
	t.Helper()
	var options []gcsfuseOption
	for _, line := range strings.Split(strings.TrimSpace(readText(t, "testdata/gcsfuse-options.tsv")), "\n")[1:] {
		f := strings.Split(line, "\t")
		options = append(options, gcsfuseOption{f[0], f[1], f[2], f[3]})
	}
	return options
}

func readText(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestEveryGcsfuseOptionIsAccepted(t *testing.T) {
	for _, g := range gcsfuseOptions(t) {
		t.Run(g.flag, func(t *testing.T) {
			value := strings.Replace(g.def, "computed", "8", 1)
			want := mustLoad(t, "--"+g.flag+"="+value)
			same := func(c *Config) { *c = *want }
			wantConfig(t, mustLoad(t, "-"+g.flag+"="+value), same)

			args, err := MountHelperArgs([]string{"b", "/m", "-o", strings.ReplaceAll(g.flag, "-", "_") + "=" + value})
			if err != nil {
				t.Fatal(err)
			}
			wantConfig(t, mustLoad(t, args...), same)

			if g.key != "" {
				nested := strings.ReplaceAll(g.key, ".", ": {") + fmt.Sprintf(": %q", value) + strings.Repeat("}", strings.Count(g.key, "."))
				wantConfig(t, mustLoad(t, fileFlag(t, nested)), same)
			}
			if o := known().byFlag[g.flag]; o.key != g.key || (o.value.kind == kindBool) != (g.kind == "bool") {
				t.Errorf("has key %q and kind %s, want %+v", o.key, o.value.kind, g)
			}
			if !slices.Contains([]string{"string", "[]string", "resolvedPath"}, g.kind) {
				_, _, err := loadArgs("--" + g.flag + "=rubbish")
				wantError(t, err, "--"+g.flag+" cannot be")
			}
		})
	}
}

func TestNamesAreUnique(t *testing.T) {
	names := Names()
	if len(slices.Compact(slices.Clone(names))) != len(names) {
		t.Error("two options share a flag or a key")
	}
}

func TestOwnOptionsAreMarked(t *testing.T) {
	theirs := map[string]bool{configFileFlag: true}
	for _, g := range gcsfuseOptions(t) {
		theirs[g.flag] = true
	}
	for _, o := range known().options {
		if o.own == theirs[o.flag] {
			t.Errorf("--%s has own = %v", o.flag, o.own)
		}
	}
}

func TestHelpIsShort(t *testing.T) {
	shown := 0
	NewFlags().Set().VisitAll(func(f *pflag.Flag) {
		if !f.Hidden {
			shown++
		}
	})
	if shown < 8 || shown > 15 {
		t.Errorf("help shows %d flags", shown)
	}
}

func TestReferenceIsCurrent(t *testing.T) {
	const path = "../../../docs/configuration.md"
	if *update {
		if err := os.WriteFile(path, []byte(Reference()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if readText(t, path) != Reference() {
		t.Error("docs/configuration.md is out of date; run go test ./internal/app/config -update")
	}
}

func TestDifferingDefaultsAreDocumented(t *testing.T) {
	var want []string
	for _, g := range gcsfuseOptions(t) {
		if o := known().byFlag[g.flag]; o.class == honoured && (o.def != g.def || strings.HasPrefix(o.shown, o.def+" if ")) {
			theirs := strings.Replace(g.def, "computed", "2 a core, at least 16", 1)
			want = append(want, fmt.Sprintf("| `--%s` | %s | %s |", g.flag, theirs, cmp.Or(o.shown, o.def)))
		}
	}
	_, section, _ := strings.Cut(readText(t, "../../../docs/from-gcsfuse.md"), "## Defaults that differ")
	section, _, _ = strings.Cut(section, "\n## ")
	got := regexp.MustCompile("(?m)^\\| `--([^|]+\\|){3}").FindAllString(section, -1)
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		t.Errorf("docs/from-gcsfuse.md lists\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestManOptions(t *testing.T) {
	man := ManOptions()
	if !strings.Contains(man, `\fB\-\-cache\-dir\fR \fIpath\fR`) || strings.Contains(man, "dummy") {
		t.Error("want the honoured options and no others")
	}
	for line := range strings.Lines(man) {
		if strings.ContainsAny(line[:1], ".'") && line != ".TP\n" && !strings.HasPrefix(line, ".SS ") {
			t.Errorf("roff would read %q as a request", line)
		}
	}
}

func TestFewOptionsAreLeftOut(t *testing.T) {
	left := slices.DeleteFunc(slices.Clone(known().options), func(o option) bool { return o.class != unsupported && o.class != refused })
	if len(left) > 15 {
		t.Errorf("%d options are unsupported or refused", len(left))
	}
}
