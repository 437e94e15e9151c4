package mount

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
)

// Up to these sizes, a snapshot is checked whole before it is mounted. Each block of a larger one is checked when it is read.
const (
	verifiedLocalBytes  = 256 * mib
	verifiedRemoteBytes = 4 * mib
)

// openSnapshot also settles which bucket and directory are mounted.
func (m *Mount) openSnapshot(ctx context.Context) error {
	name := m.cfg.Snapshot
	if name == "" {
		return nil
	}
	file, err := m.openFile(ctx, name)
	if err != nil {
		return fmt.Errorf("cannot open the snapshot: %w", err)
	}
	s, err := snapshot.Open(ctx, file)
	if err == nil && (file.Size <= verifiedRemoteBytes || file.Size <= verifiedLocalBytes && !config.IsURL(name)) {
		err = s.Verify(ctx)
	}
	if err != nil {
		return err
	}
	m.snapshot, m.bucket, m.root = s, cmp.Or(m.bucket, s.Bucket), cmp.Or(m.root, s.Prefix)
	if m.bucket != s.Bucket || !strings.HasPrefix(m.root, s.Prefix) {
		return fmt.Errorf("the snapshot %s is of gs://%s/%s, which does not hold gs://%s/%s", name, s.Bucket, s.Prefix, m.bucket, m.root)
	}
	return nil
}

// snapshotBucket returns the bucket of the snapshot, once the service has accepted this mount's credentials. Offline it returns nil.
func (m *Mount) snapshotBucket(ctx context.Context, earlier *volume.Record) (bucket.Bucket, error) {
	s := m.snapshot
	if earlier != nil && earlier.Snapshot != s.ID {
		return nil, fmt.Errorf("the snapshot %s has been replaced since it was mounted", m.cfg.Snapshot)
	}
	if m.cfg.Offline {
		return nil, nil
	}
	live, err := m.knownBucket(ctx, s.Bucket, bucket.Capabilities{})
	if err == nil && earlier == nil {
		err = m.tryFirstObject(ctx)
	}
	return live, err
}

// tryFirstObject fails the start of a mount with wrong credentials. It proves no right.
func (m *Mount) tryFirstObject(ctx context.Context) error {
	cursor := m.snapshot.Scan()
	cursor.Seek(m.root)
	first, err := cursor.Next(ctx)
	if first == nil {
		return err
	}
	_, err = m.newBucket(m.snapshot.Bucket, bucket.Capabilities{}, m.checkRunner(attachTimeout)).Stat(ctx, first.Name)
	return m.withAdvice(bucket.Unless(err, bucket.ErrNotFound), checkNetwork+", or mount with --offline")
}

func (m *Mount) snapshotStatus() *control.SnapshotStatus {
	if m.snapshot == nil {
		return nil
	}
	return &control.SnapshotStatus{File: m.cfg.Snapshot, ID: m.snapshot.ID, Created: m.snapshot.Created.Format(time.RFC3339), Offline: m.cfg.Offline}
}
