package mount

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/service"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
)

// Up to these sizes, a snapshot is checked whole before it is mounted. Each block of a larger one is checked when it is read.
const (
	verifiedLocalBytes  = 256 * mib
	verifiedRemoteBytes = 4 * mib
)

// resolveTarget opens --snapshot, which decides the bucket and the directory unless the user has named them.
func (s *Storage) resolveTarget(ctx context.Context, bucketName string) (service.Target, error) {
	t, name := service.Target{Bucket: bucketName, Root: s.cfg.FileSystem.OnlyDir}, s.cfg.Snapshot
	if bucketName != "" || name == "" {
		_ = s.Expect(bucketName) // The first bucket is never refused.
	}
	if name == "" {
		return t, nil
	}
	file, err := s.OpenFile(ctx, name)
	if err != nil {
		return t, fmt.Errorf("cannot open the snapshot: %w", err)
	}
	saved, err := snapshot.Open(ctx, file)
	if err == nil && (file.Size <= verifiedRemoteBytes || file.Size <= verifiedLocalBytes && !config.IsURL(name)) {
		err = saved.Verify(ctx)
	}
	if err != nil {
		return t, err
	}
	t = service.Target{Bucket: cmp.Or(t.Bucket, saved.Bucket), Root: cmp.Or(t.Root, saved.Prefix), Snapshot: saved}
	if t.Bucket != saved.Bucket || !strings.HasPrefix(t.Root, saved.Prefix) {
		return t, fmt.Errorf("the snapshot %s is of %s, which does not hold %s", name, config.ObjectURL{Bucket: saved.Bucket, Name: saved.Prefix}, t.URL())
	}
	return t, s.Expect(t.Bucket)
}

// snapshotBucket returns the bucket of the snapshot, once the service has accepted this mount's credentials. Offline it returns nil.
func (m *Mount) snapshotBucket(ctx context.Context, earlier *volume.Record) (bucket.Bucket, error) {
	s := m.target.Snapshot
	if earlier != nil && earlier.Snapshot != s.ID {
		return nil, fmt.Errorf("the snapshot %s has been replaced since it was mounted", m.cfg.Snapshot)
	}
	if m.cfg.Offline {
		return nil, nil
	}
	live, err := m.storage.knownBucket(ctx, s.Bucket, bucket.Capabilities{})
	if err == nil && earlier == nil {
		err = m.tryFirstObject(ctx)
	}
	return live, err
}

// tryFirstObject fails the start of a mount with wrong credentials. It proves no right.
func (m *Mount) tryFirstObject(ctx context.Context) error {
	cursor := m.target.Snapshot.Scan()
	cursor.Seek(m.target.Root)
	first, err := cursor.Next(ctx)
	if first == nil {
		return err
	}
	client := m.storage.client(m.target.Bucket)
	_, err = client.open(m.target.Bucket, bucket.Capabilities{}, m.storage.checkRunner(firstAnswerTimeout)).Stat(ctx, first.Name)
	return client.withAdvice(bucket.Unless(err, bucket.ErrNotFound), checkNetwork+", or mount with --offline")
}
