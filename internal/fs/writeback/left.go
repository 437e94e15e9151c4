package writeback

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/privatedir"
	"github.com/cistern-fs/cistern/internal/data/rescue"
)

// ErrUnknown is for a name that no queue has.
var ErrUnknown = errors.New("no such queue")

// Left is a queue with changes that no mount has taken up.
type Left struct {
	Name string `json:"name"`
	Path string `json:"path"`
	Place
	Changes int       `json:"changes"`
	Bytes   int64     `json:"bytes"`
	Oldest  time.Time `json:"oldest"`
}

// ListLeft returns the queues in a --temp-dir that wait for a mount, oldest first.
func ListLeft(tempDir string) ([]Left, error) {
	parent := privatedir.Path(tempDir, queuesDir)
	entries, err := os.ReadDir(parent)
	if err != nil {
		return nil, bucket.Unless(err, fs.ErrNotExist)
	}
	var all []Left
	for _, e := range entries {
		path := filepath.Join(parent, e.Name())
		h, err := readHeader(path)
		if err != nil {
			continue
		}
		d, err := lockDir(context.Background(), path, "", 0)
		if err != nil {
			continue
		}
		d.release() // at once, since a mount that is starting would pass it over
		q := newQueue(d, Options{TempDir: tempDir})
		_, err = q.replay()
		if err != nil {
			return nil, err
		}
		if s := q.Status(); s.Changes > 0 || h.Format != formatVersion {
			all = append(all, Left{Name: e.Name(), Path: path, Place: h.Place, Changes: s.Changes, Bytes: s.Bytes, Oldest: s.Oldest.UTC()})
		}
	}
	return all, nil
}

// lockLeft takes the name of a queue that no mount has.
func lockLeft(tempDir, name string) (*queueDir, header, error) {
	path := filepath.Join(privatedir.Path(tempDir, queuesDir), name)
	h, err := readHeader(path)
	if err != nil || name != filepath.Base(name) {
		return nil, h, ErrUnknown
	}
	// Another user must not be able to plant a queue that this one would send.
	parent, err := privatedir.Open(tempDir, queuesDir)
	if err != nil {
		return nil, h, err
	}
	defer parent.Close()
	d, err := lockDir(context.Background(), path, "", 0)
	return d, h, err
}

// SendLeft is Flush for the queue that opts.Inherit names, with no mount.
func SendLeft(ctx context.Context, opts Options, held Held, attach func(context.Context, Place) (bucket.Bucket, error)) (Report, error) {
	d, h, err := lockLeft(opts.TempDir, opts.Inherit)
	if err != nil {
		return Report{}, err
	}
	defer d.release()
	err = h.checkFormat(d.path)
	if err != nil {
		return Report{}, err
	}
	remote, err := attach(ctx, h.Place)
	if err != nil {
		return Report{}, err
	}
	opts.Place, opts.Inherit = h.Place, ""
	q, err := open(ctx, remote, d, opts)
	if err != nil {
		return Report{}, err
	}
	defer q.Close()
	q.Start(noMount{})
	report, err := q.Flush(ctx, []string{""}, held)
	return report, cmp.Or(err, bucket.Unless(q.Settle(ctx), ErrNotStored))
}

// noMount is an Observer that shows nothing.
type noMount struct{}

func (noMount) Stored(_ context.Context, _ bucket.VersionID, _ *bucket.Object, show func() bool) {
	show()
}

func (noMount) Dropped(string) {}

// DropLeft deletes a queue that no mount has, with its changes.
func DropLeft(tempDir, name string) error {
	d, _, err := lockLeft(tempDir, name)
	if err != nil {
		return err
	}
	defer d.release()
	d.remove()
	return nil
}

// ListRescued returns the rescued files, and then the queues that no mount has taken up.
func ListRescued(dir rescue.Dir) ([]rescue.File, error) {
	kept, err := dir.List()
	if err != nil {
		return nil, err
	}
	queues, err := ListLeft(string(dir))
	for _, q := range queues {
		kept = append(kept, rescue.File{Name: q.Name, Path: q.Path, Size: q.Bytes, Changes: q.Changes, Record: rescue.Record{
			Endpoint: q.Endpoint, Bucket: q.Bucket, Object: q.Dir, Time: q.Oldest, Reason: "its mount ended before they were sent",
		}})
	}
	return kept, err
}
