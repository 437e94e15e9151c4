package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/spf13/pflag"
)

const (
	configFileFlag   = "config-file"
	mountOptionsFlag = "o"
)

// Flags is the command line of a mount.
type Flags struct {
	set    *pflag.FlagSet
	values map[string]*flagValue
}

// flagValue only collects text. Load parses it, so that a bad value reads the
// same from a flag as from the file.
type flagValue struct {
	option option
	texts  []string
}

func (v *flagValue) Type() string { return v.option.value.kind }

func (v *flagValue) Set(s string) error {
	if v.Type() != kindList {
		v.texts = nil
	}
	v.texts = append(v.texts, s)
	return nil
}

func (v *flagValue) String() string {
	if v.texts == nil {
		return v.option.def
	}
	return strings.Join(v.texts, ",")
}

// NewFlags defines a flag for every option.
func NewFlags() *Flags {
	f := &Flags{set: pflag.NewFlagSet("cistern", pflag.ContinueOnError), values: map[string]*flagValue{}}
	f.set.SortFlags = false
	for _, o := range known().options {
		v := &flagValue{option: o}
		f.values[o.flag] = v
		short := ""
		if o.flag == mountOptionsFlag {
			short = o.flag
		}
		flag := f.set.VarPF(v, o.flag, short, strings.TrimSuffix(o.plainHelp(), "."))
		flag.Hidden = !o.everyday
		if o.value.kind == kindBool {
			flag.NoOptDefVal = "true"
		}
	}
	return f
}

// Set returns the flags, to be parsed or added to a command. All but the
// everyday ones are hidden from help.
func (f *Flags) Set() *pflag.FlagSet { return f.set }

// Load combines the parsed flags with the config file, the profile and the
// defaults. It also returns warnings for the user.
func (f *Flags) Load() (*Config, []string, error) {
	settings, err := f.Settings()
	if err != nil {
		return nil, nil, err
	}
	return settings.Load(Source{})
}

// Settings returns what the config file and the parsed flags say.
func (f *Flags) Settings() (Settings, error) {
	var settings Settings
	if name := f.values[configFileFlag].String(); name != "" {
		path, err := localPath.parse(name)
		if err != nil {
			return nil, f.values[configFileFlag].setting().invalid(err)
		}
		settings, err = readFile(path)
		if err != nil {
			return nil, err
		}
	}
	for _, o := range known().options {
		if v := f.values[o.flag]; v.texts != nil {
			settings = append(settings, v.setting())
		}
	}
	return settings, nil
}

func (v *flagValue) setting() setting {
	return setting{flag: v.option.flag, text: v.String(), name: v.option.spelling()}
}

// NormalizeArgs gives a second dash to long flags written with one, as gcsfuse
// allows. It leaves alone the values of flags and whatever follows "--".
func NormalizeArgs(args []string) []string {
	out := slices.Clone(args)
	afterForeign := false // the last argument was a flag of some other command, and may take a value
	for i := 0; i < len(out) && out[i] != "--"; i++ {
		arg, mayBeValue := out[i], afterForeign
		afterForeign = false
		rest, isFlag := strings.CutPrefix(arg, "-")
		if !isFlag {
			continue
		}
		rest, twoDashes := strings.CutPrefix(rest, "-")
		name, _, hasValue := strings.Cut(rest, "=")
		o, ours := known().byFlag[name]
		long := len(name) > 1 || rest == "o=" // pflag would read "-o=" as the value "="
		if !twoDashes && long && (ours || !mayBeValue && looksLong(rest)) {
			out[i], twoDashes = "-"+arg, true
		}
		switch {
		case hasValue:
		case !ours:
			afterForeign = twoDashes
		case o.value.kind != kindBool:
			i++
		}
	}
	return out
}

// looksLong tells an unknown long flag from a negative number and from -o with
// its value attached, as in -oro.
func looksLong(arg string) bool {
	if value, ok := strings.CutPrefix(arg, mountOptionsFlag); ok {
		first, _, _ := strings.Cut(value, ",")
		if isKernelWord(first) || isMountCommandWord(first) {
			return false
		}
	}
	return unicode.IsLetter(rune(arg[0]))
}

// FlagError adds the likely spelling to pflag's error for an unknown flag, and
// returns other errors as they are.
func FlagError(err error, set *pflag.FlagSet) error {
	var unknown *pflag.NotExistError
	if !errors.As(err, &unknown) {
		return err
	}
	var names []string
	set.VisitAll(func(f *pflag.Flag) { names = append(names, f.Name) })
	if unknown.GetSpecifiedShortnames() == "" {
		if name := nearest(unknown.GetSpecifiedName(), names); name != "" {
			return fmt.Errorf("%w; did you mean --%s?", err, name)
		}
	}
	return fmt.Errorf("%w; see --help for the flags", err)
}
