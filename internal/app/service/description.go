package service

import (
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/bucket"
)

// Describe implements control.Service.
func (s *Service) Describe() control.Description { return Describe(s.Target, *s.Config) }

// Describe returns the same for all mounts of one target that behave alike, however their options are spelt.
func Describe(t Target, cfg config.Config) control.Description {
	d := control.Description{URL: t.URL(), Settings: map[string]string{}}
	if t.Snapshot != nil {
		d.SnapshotID = t.Snapshot.ID
	}
	cfg.Foreground, cfg.FileSystem.OnlyDir = false, t.Root
	cfg.Mount.Options = slices.Compact(slices.Sorted(slices.Values(cfg.Mount.Options)))
	addFields(d.Settings, "", reflect.ValueOf(cfg))
	for _, variable := range decidingVariables(t, cfg.Auth) {
		d.Settings[variable] = os.Getenv(variable)
	}
	return d
}

// decidingVariables names those of the environment that choose a mount's server or identity.
func decidingVariables(t Target, auth config.Auth) []string {
	switch {
	case bucket.IsS3(t.Bucket):
		return []string{"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_ROLE_ARN", "AWS_ACCESS_KEY_ID"}
	case auth.Anonymous || auth.KeyFile != "" || auth.TokenURL != "":
		return nil
	}
	return []string{"GOOGLE_APPLICATION_CREDENTIALS"}
}

// addFields adds each field of a struct as text, under a name such as FileCache.Dir.
func addFields(settings map[string]string, prefix string, fields reflect.Value) {
	for i := range fields.NumField() {
		name, field := prefix+fields.Type().Field(i).Name, fields.Field(i)
		if field.Kind() == reflect.Struct {
			addFields(settings, name+".", field)
		} else {
			settings[name] = strconv.Quote(fmt.Sprint(field)) // a path need not be UTF-8, as JSON must
		}
	}
}

// Difference names the existing mount by what sets it apart, or returns "". It quotes no value, since one may be secret.
func Difference(existing, wanted control.Description) string {
	switch {
	case existing.URL != wanted.URL:
		return "a mount of " + existing.URL
	case existing.SnapshotID != wanted.SnapshotID:
		return "a mount of another version of " + existing.URL
	}
	var differing []string
	for _, name := range slices.Sorted(maps.Keys(wanted.Settings)) {
		if existing.Settings[name] != wanted.Settings[name] {
			differing = append(differing, name)
		}
	}
	if len(differing) == 0 {
		return ""
	}
	return fmt.Sprintf("a mount of %s that has other settings (%s)", existing.URL, strings.Join(differing, ", "))
}
