package mount

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
)

// describeTimeout is how long the mount that is there may take to say what it is.
const describeTimeout = 3 * time.Second

// Exists reports whether the mount that opts describe has been made already. It fails if Cistern has
// another mount on that directory. Whatever else is there is left for Start to clear or refuse.
func Exists(ctx context.Context, opts Options) (bool, error) {
	entry, mounted := fusefs.LiveMountAt(opts.MountPoint)
	if !mounted || entry.Root != "/" {
		return false, nil
	}
	asking, cancel := context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	existing, err := control.NewClient(entry).Describe(asking)
	if err != nil {
		return false, ctx.Err()
	}
	wanted, err := describe(ctx, opts)
	if err != nil {
		return false, err
	}
	difference := differenceFrom(existing, wanted)
	if difference != "" {
		return false, fmt.Errorf("the mount point %s is busy with %s; unmount that first, or choose another directory", opts.MountPoint, difference)
	}
	return true, nil
}

// describe returns what the mount would say of itself. It opens the snapshot, whose file may have been replaced.
func describe(ctx context.Context, opts Options) (control.Description, error) {
	m := &Mount{opts: opts, cfg: opts.Config, bucket: opts.Bucket, root: opts.Config.FileSystem.OnlyDir, metrics: metrics.New(), limits: chooseLimits(opts.Config)}
	defer m.runClosers()
	err := m.openSnapshot(ctx)
	return m.Describe(), err
}

// Describe implements control.Service.
func (m *Mount) Describe() control.Description {
	d := control.Description{URL: "gs://" + cmp.Or(m.bucket, "*") + "/" + m.root, Settings: map[string]string{}}
	if m.snapshot != nil {
		d.SnapshotID = m.snapshot.ID
	}
	cfg := *m.cfg
	cfg.Foreground, cfg.FileSystem.OnlyDir = false, m.root
	cfg.Mount.Options = slices.Compact(slices.Sorted(slices.Values(cfg.Mount.Options)))
	addFields(d.Settings, "", reflect.ValueOf(cfg))
	if auth := cfg.Auth; !auth.Anonymous && auth.KeyFile == "" && auth.TokenURL == "" {
		const variable = "GOOGLE_APPLICATION_CREDENTIALS"
		d.Settings[variable] = os.Getenv(variable)
	}
	return d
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

// differenceFrom names the existing mount by what sets it apart, or returns "". It quotes no value, since one may be secret.
func differenceFrom(existing, wanted control.Description) string {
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
