package config

import (
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/spf13/pflag"
)

const helperUsage = "usage: mount.cistern BUCKET DIR [-o OPTION,...]"

// ErrFakeMount comes from MountHelperArgs, beside a valid command line, when
// mount(8) was run with -f. The helper should then succeed without mounting.
var ErrFakeMount = errors.New("not mounting, because of -f")

// MountHelperArgs turns the arguments that mount(8) gives to its helper, less
// the program name, into an ordinary command line: flags, "--", the bucket and
// the mount point.
func MountHelperArgs(args []string) ([]string, error) {
	set := pflag.NewFlagSet("mount.cistern", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	lists := set.StringArrayP("options", "o", nil, "")
	fake := set.BoolP("fake", "f", false, "")
	// The rest change nothing. Even with -s, a misspelt option is an error:
	// dropping a misspelt ro or only_dir would expose the bucket.
	set.BoolP("no-mtab", "n", false, "")
	set.BoolP("sloppy", "s", false, "")
	set.BoolP("verbose", "v", false, "")
	set.StringP("types", "t", "", "")
	if err := set.Parse(args); errors.Is(err, pflag.ErrHelp) {
		return nil, errors.New(helperUsage)
	} else if err != nil {
		return nil, fmt.Errorf("%w; %s", err, helperUsage)
	}
	if set.NArg() != 2 {
		return nil, errors.New("expected a bucket and a mount point; " + helperUsage)
	}

	var out []string
	for _, options := range *lists {
		words, err := splitWords(options)
		if err != nil {
			return nil, fmt.Errorf("in the mount options %q, %w", excerpt(options), err)
		}
		for _, word := range words {
			flags, err := fstabFlags(word)
			if err != nil {
				return nil, err
			}
			out = append(out, flags...)
		}
	}

	bucket := set.Arg(0)
	if path.IsAbs(bucket) {
		// mount(8) makes the bucket a path if the working directory has a file of that name.
		bucket = path.Base(bucket)
	}
	out = append(out, "--", bucket, set.Arg(1))
	if *fake {
		return out, ErrFakeMount
	}
	return out, nil
}

// fstabFlags returns the arguments that one fstab option stands for.
func fstabFlags(word string) ([]string, error) {
	// mount(8) adds rw unasked, and it must not displace the config file's options.
	if word == "rw" || isMountCommandWord(word) {
		return nil, nil
	}
	name, value, hasValue := strings.Cut(word, "=")
	value, name = unquote(value), dashed(name)
	for _, o := range known().options {
		switch {
		case dashed(o.flag) != name:
			continue
		case o.value.kind == kindBool && value == "":
			value = "true"
		case !hasValue:
			return nil, fmt.Errorf("the mount option %[1]s needs a value; write %[1]s=VALUE", word)
		}
		return []string{"--" + o.flag + "=" + value}, nil
	}
	return []string{"-o", word}, nil
}
