package config

import (
	"encoding/json"
	"fmt"
)

// Settings is what a user has given, in a form that can be sent to another process.
type Settings []setting

// Load combines the settings with the profile and the defaults. It also returns warnings for the user.
func (s Settings) Load() (*Config, []string, error) {
	for _, given := range s {
		if _, ok := known().byFlag[given.flag]; !ok {
			return nil, nil, fmt.Errorf("%s%s is unknown to this version", given.place, given.name)
		}
	}
	return load(s)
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
