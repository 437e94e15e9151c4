package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// kernelWords are the -o words that a FUSE mount knows. Those ending in "="
// take a value.
var kernelWords = []string{
	"ro", "rw", "allow_other", "default_permissions", "auto_unmount",
	"dev", "nodev", "suid", "nosuid", "exec", "noexec", "sync", "async", "dirsync",
	"atime", "noatime", "diratime", "nodiratime", "relatime", "norelatime",
	"strictatime", "nostrictatime", "lazytime", "nolazytime", "symfollow", "nosymfollow",
	"max_read=", "fsname=", "subtype=", "context=", "fscontext=", "defcontext=", "rootcontext=",
}

// mountCommandWords mean something only to mount(8) or systemd, except for
// nonempty, which FUSE 2 needed and old fstab lines still carry.
var mountCommandWords = []string{
	"user", "nouser", "users", "owner", "group", "auto", "noauto",
	"_netdev", "no_netdev", "nofail", "defaults", "comment", "nonempty",
}

func isKernelWord(word string) bool {
	if name, value, ok := strings.Cut(word, "="); ok {
		return value != "" && slices.Contains(kernelWords, name+"=")
	}
	return slices.Contains(kernelWords, word)
}

func isMountCommandWord(word string) bool {
	name, _, _ := strings.Cut(word, "=")
	name = strings.ToLower(name)
	return strings.HasPrefix(name, "x-") || slices.Contains(mountCommandWords, strings.ReplaceAll(name, "-", "_"))
}

type parsedMountOptions struct {
	readOnly, allowOther bool
	rest                 []string
}

func parseMountOptions(s string) (parsedMountOptions, error) {
	var m parsedMountOptions
	words, err := splitWords(s)
	if err != nil {
		return m, err
	}
	for _, word := range words {
		switch {
		case word == "ro" || word == "rw":
			m.readOnly = word == "ro"
		case word == "allow_other":
			m.allowOther = true
		case isKernelWord(word):
			m.rest = append(m.rest, word)
		case !isMountCommandWord(word):
			return m, unknownWord(word)
		}
	}
	return m, nil
}

func unknownWord(word string) error {
	name, _, _ := strings.Cut(word, "=")
	names := slices.Concat(kernelWords, mountCommandWords, slices.Sorted(maps.Keys(known().byFlag)))
	likely := nearest(name, names)
	if o, ok := known().byFlag[likely]; ok {
		return fmt.Errorf("%q is not a mount option; did you mean %s (%s in fstab)?",
			excerpt(word), o.spelling(), strings.ReplaceAll(likely, "-", "_"))
	}
	if likely == "" {
		return fmt.Errorf("%q is not a mount option, so remove it", excerpt(word))
	}
	if strings.HasSuffix(likely, "=") {
		likely += "VALUE"
	}
	return fmt.Errorf("%q is not a mount option; did you mean %s?", excerpt(word), likely)
}

// splitWords splits mount options at the commas outside quotes. A quote opens
// only a word or a value, so that an apostrophe in a name is just that. Values
// keep their quotes, which the kernel needs in an SELinux context.
func splitWords(s string) ([]string, error) {
	var words []string
	for s != "" {
		s = strings.TrimLeft(s, ", \t")
		end := 0
		for ; end < len(s) && s[end] != ','; end++ {
			if !isQuote(s[end]) || end > 0 && s[end-1] != '=' {
				continue
			}
			n := strings.IndexByte(s[end+1:], s[end])
			if n < 0 {
				return nil, errors.New("a quote is not closed, so add the other one")
			}
			end += n + 1
		}
		word := strings.TrimSpace(s[:end])
		s = s[end:]
		if inner := unquote(word); inner != word {
			more, err := splitWords(inner)
			if err != nil {
				return nil, err
			}
			words = append(words, more...)
		} else if word != "" {
			words = append(words, word)
		}
	}
	return words, nil
}

func isQuote(c byte) bool { return c == '"' || c == '\'' }

// unquote removes one pair of quotes that encloses all of s.
func unquote(s string) string {
	if len(s) >= 2 && isQuote(s[0]) && strings.IndexByte(s[1:], s[0]) == len(s)-2 {
		return s[1 : len(s)-1]
	}
	return s
}
