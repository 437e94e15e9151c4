package config

import (
	"fmt"
	"slices"
	"strings"
	"sync"
)

// class says what Cistern does about an option.
type class int

const (
	honoured    class = iota
	needless          // accepted in silence
	unsupported       // accepted with a warning, unless left at its default
	refused           // an error, unless left at its default
)

func (c class) String() string {
	return [...]string{"honoured", "needless", "unsupported", "refused"}[c]
}

// option is one row of the table.
type option struct {
	flag  string
	key   string // dotted YAML key; "" if there is none
	def   string // the default, as a user would write it
	value value
	help  string // the meaning, or for the other classes the reason
	class class

	shown    string // describes a default that depends on the machine
	everyday bool   // listed by --help
	own      bool   // not an option of gcsfuse
}

// group is a run of honoured options under one heading of the reference.
type group struct {
	title   string
	options []option
}

// value is an option's parser, tied to the field that it fills.
type value struct {
	kind string
	set  func(text string) error
	same func(a, b string) bool // whether two valid texts mean the same
}

// into stores what p reads in dst.
func into[T any](dst *T, p parser[T]) value {
	return value{
		kind: p.kind,
		set: func(text string) (err error) {
			*dst, err = p.parse(text)
			return err
		},
		same: func(a, b string) bool {
			x, _ := p.parse(a)
			y, _ := p.parse(b)
			return fmt.Sprint(x) == fmt.Sprint(y)
		},
	}
}

// checked reads a value with p and discards it.
func checked[T any](p parser[T]) value { return into(new(T), p) }

// table returns every option, tied to the fields of d.
func table(d *draft) []option {
	var all []option
	for _, g := range honouredGroups(d) {
		all = append(all, g.options...)
	}
	return append(all, compatOptions()...)
}

// catalog is the table for those who need only names and descriptions. Its
// values are shared, and must not be set.
type catalog struct {
	options  []option
	byFlag   map[string]option
	byKey    map[string]option
	sections map[string]bool // every proper prefix of a key
}

var (
	catalogOnce sync.Once
	theCatalog  catalog
)

// known returns the catalog. It cannot be a plain variable, because the table
// refers back to it for the spelling of a flag given as a mount option.
func known() *catalog {
	catalogOnce.Do(func() { theCatalog = newCatalog() })
	return &theCatalog
}

func newCatalog() catalog {
	c := catalog{
		options:  table(new(draft)),
		byFlag:   map[string]option{},
		byKey:    map[string]option{},
		sections: map[string]bool{},
	}
	for _, o := range c.options {
		c.byFlag[o.flag] = o
		if o.key != "" {
			c.byKey[o.key] = o
		}
		for i, r := range o.key {
			if r == '.' {
				c.sections[o.key[:i]] = true
			}
		}
	}
	return c
}

// Names lists every flag, as "--name", and every dotted YAML key, sorted.
func Names() []string {
	var names []string
	for _, o := range known().options {
		names = append(names, "--"+o.flag)
		if o.key != "" {
			names = append(names, o.key)
		}
	}
	slices.Sort(names)
	return names
}

// spelling is the flag as the manual and messages write it.
func (o option) spelling() string {
	if o.flag == mountOptionsFlag {
		return "-o"
	}
	return "--" + o.flag
}

// plainHelp is the help without its Markdown code marks.
func (o option) plainHelp() string { return strings.ReplaceAll(o.help, "`", "") }

// FlagOf returns the flag of the option that has name as its flag or as its dotted key. For one of
// gcsfuse's that Cistern accepts and does not act on, it also reports that.
func FlagOf(name string) (flag string, inert, found bool) {
	o, found := known().byKey[name]
	if !found {
		o, found = known().byFlag[name]
	}
	return o.flag, found && (o.class == needless || o.class == unsupported), found
}
