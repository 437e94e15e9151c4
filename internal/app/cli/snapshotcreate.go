package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/renameio/v2"
	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
)

func snapshotCreateCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "create [flags] gs|s3://BUCKET[/DIR] FILE",
		Short: "List a tree, and save that",
		Long:  "List a tree, and save that as FILE, in place of any file of that name. Objects that change meanwhile may be in it or not.",
		Args:  operands(2, 2),
	}
	reports := c.Flags().StringArray("from-inventory", nil, "read this inventory `REPORT` instead of listing: a CSV file, which may be gzipped, or the JSON manifest of several; may be repeated")
	asJSON := c.Flags().Bool("json", false, "describe the snapshot in JSON")
	connect := takeConnectionFlags(c, "temp-dir")
	c.RunE = func(c *cobra.Command, args []string) error {
		tree, err := config.ParseTreeURL(args[0])
		if err != nil {
			return err
		}
		storage, err := connect()
		if err != nil {
			return err
		}
		defer storage.Close()
		err = storage.Expect(tree.Bucket)
		if err != nil {
			return err
		}
		m := &snapshotMaker{storage: storage.Storage, tree: tree, reports: *reports, tempDir: storage.cfg.Write.TempDir, display: newProgressDisplay(os.Stderr)}
		info, err := m.save(c.Context(), args[1])
		m.display.clear()
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(c, info)
		}
		return say(c, fmt.Sprintf("saved %s (%s) as %s, with the ID %s", counted(info.Objects, "object", "objects"), size(info.Bytes), args[1], info.ID))
	}
	return c
}

type snapshotMaker struct {
	storage *mount.Storage
	tree    config.ObjectURL
	reports []string
	tempDir string
	display progressDisplay
}

// save gives the snapshot its name only once it is whole. A new file is private, since it names every object.
func (m *snapshotMaker) save(ctx context.Context, name string) (snapshot.Info, error) {
	if config.IsURL(name) {
		return m.saveInBucket(ctx, name)
	}
	existing, err := os.Stat(name)
	if err == nil && !existing.Mode().IsRegular() {
		return snapshot.Info{}, fmt.Errorf("%s is not a regular file; name the file to write", name)
	}
	file, err := renameio.NewPendingFile(name, renameio.WithTempDir(filepath.Dir(name)), renameio.WithPermissions(0o600), renameio.WithExistingPermissions())
	if err != nil {
		return snapshot.Info{}, fmt.Errorf("cannot write %s: %w", name, errors.Unwrap(err))
	}
	defer file.Cleanup() //nolint:errcheck // nothing more can be done about a temporary file
	info, err := m.write(ctx, file)
	if err != nil {
		return info, err
	}
	return info, file.CloseAtomicallyReplace()
}

func (m *snapshotMaker) saveInBucket(ctx context.Context, name string) (snapshot.Info, error) {
	to, err := config.ParseObjectURL(name)
	if err == nil {
		err = m.storage.Expect(to.Bucket)
	}
	if err != nil {
		return snapshot.Info{}, err
	}
	file, err := os.CreateTemp(m.tempDir, "cistern-snapshot-")
	if err != nil {
		return snapshot.Info{}, fmt.Errorf("%w; give --temp-dir a directory that this user may write to", err)
	}
	defer file.Close()
	_ = os.Remove(file.Name()) // so that it goes with the process
	info, err := m.write(ctx, file)
	if err != nil {
		return info, err
	}
	length, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return info, err
	}
	return info, m.storage.Upload(ctx, to, file, length)
}

func (m *snapshotMaker) write(ctx context.Context, to io.Writer) (snapshot.Info, error) {
	info := snapshot.Info{Bucket: m.tree.Bucket, Prefix: m.tree.Name, Created: time.Now().UTC().Truncate(time.Second)}
	progress := func(i snapshot.Info) { m.display.show(control.Progress{Files: i.Objects, Bytes: i.Bytes}) }
	var add func(*snapshot.Writer) error
	if len(m.reports) > 0 {
		reports, err := m.openReports(ctx)
		if err != nil {
			return info, err
		}
		add = func(w *snapshot.Writer) error { return w.AddInventory(ctx, reports, m.tempDir, progress) }
	} else {
		stored, err := m.storage.Bucket(ctx, info.Bucket, info.Prefix)
		if err != nil {
			return info, fmt.Errorf("bucket %s: %w", info.Bucket, err)
		}
		info.Hierarchical = stored.Capabilities().Folders
		add = func(w *snapshot.Writer) error { return w.AddListed(ctx, stored, progress) }
	}
	w := snapshot.NewWriter(to, info)
	err := add(w)
	if err != nil {
		return info, err
	}
	if w.Progress().Objects == 0 {
		return info, fmt.Errorf("there is no object under %s; check its spelling", m.tree)
	}
	return w.Finish()
}

func (m *snapshotMaker) openReports(ctx context.Context) (reports []snapshot.Report, err error) {
	for _, name := range m.reports {
		report, err := m.openReport(ctx, name)
		if err != nil {
			return nil, err
		}
		reports = append(reports, report)
	}
	return reports, nil
}

// openReport opens one file or, if that is a manifest, the shards that lie beside it.
func (m *snapshotMaker) openReport(ctx context.Context, name string) (report snapshot.Report, err error) {
	file, err := m.storage.OpenFile(ctx, name)
	if err != nil || !strings.EqualFold(filepath.Ext(name), ".json") {
		return snapshot.Report{Files: []snapshot.File{file}}, err
	}
	report.Manifest, err = snapshot.ReadManifest(ctx, file)
	if err != nil {
		return report, err
	}
	for _, shard := range report.Manifest.Shards {
		file, err = m.storage.OpenFile(ctx, name[:strings.LastIndexByte(name, '/')+1]+filepath.Base(shard))
		if err != nil {
			return report, err
		}
		report.Files = append(report.Files, file)
	}
	return report, nil
}
