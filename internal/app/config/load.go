package config

import (
	"encoding/json"
	"fmt"
	"strings"
)

// setting is a value that the user gave, with what a message needs to point at it.
type setting struct {
	flag  string
	text  string
	name  string // the flag or key as the user knows it
	place string // "FILE: line N: ", or "" for a flag
}

func (s setting) invalid(reason error) error {
	return fmt.Errorf("%s%s cannot be %q: %w", s.place, s.name, excerpt(s.text), reason)
}

// loader combines the defaults, the profile and the user's settings.
type loader struct {
	draft
	options  map[string]option  // by flag, tied to draft
	given    map[string]setting // by flag; the last one given
	warnings []string
}

// Default returns the configuration of a mount that is given no options.
func Default() *Config {
	c, _, err := load(nil, Source{})
	if err != nil {
		panic(err) // a fault in the table, which any test run shows
	}
	return c
}

// load builds a Config from settings, of which later ones win. Those that lose
// are checked too, so that a flag does not hide a fault in the file.
func load(settings []setting, source Source) (*Config, []string, error) {
	l := &loader{options: map[string]option{}, given: map[string]setting{}}
	for _, o := range table(&l.draft) {
		l.options[o.flag] = o
		if err := o.value.set(o.def); err != nil {
			return nil, nil, fmt.Errorf("default of --%s: %w", o.flag, err)
		}
	}
	for _, s := range settings {
		if err := l.options[s.flag].value.set(s.text); err != nil {
			return nil, nil, s.invalid(err)
		}
		l.given[s.flag] = s
	}
	if err := l.applyProfile(); err != nil {
		return nil, nil, err
	}
	if err := l.resolve(); err != nil {
		return nil, nil, err
	}
	if err := l.applySource(source); err != nil {
		return nil, nil, err
	}
	if err := l.reviewCompat(); err != nil {
		return nil, nil, err
	}
	c := l.Config
	return &c, l.warnings, nil
}

func (l *loader) has(flag string) bool {
	_, ok := l.given[flag]
	return ok
}

// applyProfile fills in the values of the machine type, and then of the profile, wherever the user gave none.
func (l *loader) applyProfile() error {
	if l.noProfile && l.profile != "" {
		l.warnings = append(l.warnings, fmt.Sprintf("profile %s has no effect, because disable-autoconfig is set", l.profile))
	}
	if l.noProfile {
		return nil
	}
	for _, p := range presetsFor(l.machineType, l.profile) {
		if l.has(p.flag) {
			continue
		}
		if err := l.options[p.flag].value.set(p.text); err != nil {
			return fmt.Errorf("preset of --%s: %w", p.flag, err)
		}
	}
	return nil
}

// reviewCompat refuses, or warns about, what was asked for and will not happen.
func (l *loader) reviewCompat() error {
	var ignored []string
	for _, o := range known().options {
		s, ok := l.given[o.flag]
		if !ok || o.class == honoured || o.class == needless || o.value.same(s.text, o.def) {
			continue
		}
		if o.class == refused {
			reason := strings.TrimSuffix(o.plainHelp(), ".")
			return fmt.Errorf("%s%s is not supported, and if it were ignored, %s; remove it",
				s.place, s.name, strings.ToLower(reason[:1])+reason[1:])
		}
		ignored = append(ignored, s.name)
	}
	if len(ignored) > 0 {
		l.warnings = append(l.warnings, "ignoring options that Cistern does not support: "+strings.Join(ignored, ", "))
	}
	return nil
}

// Settings is what a user has given, in a form that can be sent to another process.
type Settings []setting

// Load combines the settings with the profile and the defaults. It also returns warnings for the user.
func (s Settings) Load(source Source) (*Config, []string, error) {
	for _, given := range s {
		if _, ok := known().byFlag[given.flag]; !ok {
			return nil, nil, fmt.Errorf("%s%s is unknown to this version", given.place, given.name)
		}
	}
	return load(s, source)
}

// MarshalJSON writes bytes, since a path need not be UTF-8.
func (s setting) MarshalJSON() ([]byte, error) {
	return json.Marshal([4][]byte{[]byte(s.flag), []byte(s.text), []byte(s.name), []byte(s.place)})
}

// UnmarshalJSON reads what MarshalJSON writes.
func (s *setting) UnmarshalJSON(text []byte) error {
	var fields [4][]byte
	err := json.Unmarshal(text, &fields)
	*s = setting{flag: string(fields[0]), text: string(fields[1]), name: string(fields[2]), place: string(fields[3])}
	return err
}
