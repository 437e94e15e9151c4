package mount

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/service"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

// startCheckTimeout bounds a request whose only purpose is a warning.
const startCheckTimeout = 5 * time.Second

// warn logs something that whoever starts the mount should know, and shows it to them.
func (m *Mount) warn(text string) {
	m.log.Warn(text)
	if m.opts.ShowWarning != nil {
		m.opts.ShowWarning(text)
	}
}

// checkCredentials is for a mount of every bucket, which sends no request of its own as it starts.
func (m *Mount) checkCredentials(ctx context.Context) error {
	if m.target.Bucket != "" || m.takesOver() {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, startCheckTimeout)
	defer cancel()
	err := m.storage.gcs.CheckCredentials(limited)
	switch {
	case err == nil, ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, bucket.ErrPermission) && !m.cfg.Retry.AtMount:
		return err
	}
	m.warn("no bucket can be opened until the credentials work: " + err.Error())
	return nil
}

// checkOnlyDir warns of what may be a misspelt name. It is no error, since a writer may start in an empty directory.
func (m *Mount) checkOnlyDir(ctx context.Context) {
	v := m.ns.Attached()[m.target.Bucket]
	if v == nil || m.cfg.FileSystem.OnlyDir == "" || m.takesOver() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, startCheckTimeout)
	defer cancel()
	if isEmpty(ctx, v.Content, v.Root) {
		m.warn("--only-dir names " + m.target.URL() + ", which holds nothing")
	}
}

// isEmpty reports false if it cannot tell, as without the right to list.
func isEmpty(ctx context.Context, b bucket.Reader, dir string) bool {
	shows := func(name string) bool { return name != dir && name != dir+bucket.TempDir && !bucket.IsTemp(name) }
	// A page has room for the directory's placeholder, the temporary directory, and one name more.
	query := bucket.Query{Prefix: dir, Shallow: true, Limit: 3}
	for {
		page, err := b.List(ctx, query)
		if err != nil || slices.ContainsFunc(page.Prefixes, shows) || slices.ContainsFunc(page.Objects, func(o bucket.Object) bool { return shows(o.Name) }) {
			return false
		}
		if page.NextToken == "" {
			return true
		}
		query.PageToken = page.NextToken
	}
}

// checkDirs refuses a directory that the mount would hide, since the mount would then wait for itself.
func checkDirs(cfg *config.Config, mountPoint string) error {
	dirs := map[string]string{"--cache-dir": cfg.FileCache.Dir, "--log-file": cfg.Log.File}
	if !cfg.Mount.ReadOnly {
		dirs["--temp-dir"] = cfg.Write.TempDir
	}
	table, err := mounttable.Read()
	if err != nil {
		return err
	}
	table[mountPoint] = mounttable.Entry{Dir: mountPoint, Type: "fuse"}
	for flag, dir := range dirs {
		if place, err := table.Locate(dir); dir != "" && err == nil && place.Mount.Dir == mountPoint {
			return fmt.Errorf("%s %s lies inside the mount point; choose a place outside it", flag, dir)
		}
	}
	return nil
}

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
	storage := NewStorage(opts.Config, opts.Version, slog.New(slog.DiscardHandler))
	defer storage.Close()
	target, err := storage.resolveTarget(ctx, opts.Bucket) // a snapshot's file may have been replaced
	if err != nil {
		return false, err
	}
	difference := service.Difference(existing, service.Describe(target, *opts.Config))
	if difference != "" {
		return false, fmt.Errorf("the mount point %s is busy with %s; unmount that first, or choose another directory", opts.MountPoint, difference)
	}
	return true, nil
}
