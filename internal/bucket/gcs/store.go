package gcs

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"math"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// noSuchGeneration makes a change fail its precondition, which the service checks after the caller's rights.
const noSuchGeneration = math.MaxInt64

// Options describes a bucket.
type Options struct {
	Name         string
	Root         string // of the mount: "" or "a/b/"
	Capabilities bucket.Capabilities
	Log          *slog.Logger
}

type store struct {
	API
	opts  Options
	zonal bool
	temps *bucket.Temps

	retentionKnown, retains atomic.Bool
}

// New returns the bucket that api leads to. It repeats no request, so api should be Reliable.
func New(api API, opts Options) bucket.Bucket {
	s := &store{API: api, opts: opts, zonal: opts.Capabilities.Append}
	s.temps = &bucket.Temps{Bucket: s, Dir: opts.Root + bucket.TempDir, Log: opts.Log}
	s.temps.PutEmpty = func(ctx context.Context, name string, metadata map[string]string) (bucket.VersionID, error) {
		return s.putEmpty(ctx, format.Stamped(name, metadata, time.Now()))
	}
	s.temps.AbortUpload = s.AbortMultipart
	return s
}

func (s *store) Name() string                      { return s.opts.Name }
func (s *store) Capabilities() bucket.Capabilities { return s.opts.Capabilities }
func (s *store) Temps() *bucket.Temps              { return s.temps }

func (s *store) putEmpty(ctx context.Context, t bucket.Target) (bucket.VersionID, error) {
	if s.zonal {
		v, err := s.Append(t, bucket.Version{}).Flush(ctx, strings.NewReader(""), 0, bucket.Leave)
		return v.VersionID, err
	}
	o, err := s.Put(ctx, t, strings.NewReader(""), bucket.Content{})
	if err != nil {
		return 0, err
	}
	s.retains.CompareAndSwap(false, o.Retained)
	return o.VersionID, nil
}

func (s *store) CheckCreate(ctx context.Context, name string) error {
	_, err := s.putEmpty(ctx, bucket.Target{Name: name, IfVersion: noSuchGeneration})
	return bucket.Unless(err, bucket.ErrPrecondition, bucket.ErrNotFound)
}

func (s *store) NewUpload(spec bucket.UploadSpec) bucket.Upload {
	if s.zonal {
		return s.newStaged(spec)
	}
	return s.newUpload(spec)
}

// follow returns a temporary object that the rename of a directory has moved away from name, or else nil.
func (s *store) follow(ctx context.Context, name string) *bucket.Object {
	now := s.temps.Locate(ctx, name)
	if now == name {
		return nil
	}
	live, _ := s.Stat(ctx, now) // the caller then fails under the old name
	return live
}

// tempAttrs are those of a temporary object with bytes of a file: it is as secret as the file, and of the same class, so that they can be composed.
func tempAttrs(file bucket.Attrs) bucket.Attrs {
	return bucket.Attrs{StorageClass: file.StorageClass, KMSKey: file.KMSKey, ACL: file.ACL}
}

func (s *store) Copy(ctx context.Context, from bucket.Stored, content io.ReaderAt, to string) (*bucket.Object, error) {
	live, err := s.Stat(ctx, from.Name)
	if err != nil {
		return nil, err
	}
	target := bucket.Target{Name: to, Attrs: tempAttrs(live.Attrs)}
	if !s.zonal {
		return s.Compose(ctx, target, []bucket.Ref{{Name: from.Name, VersionID: from.VersionID}}, from.Content())
	}
	target.Metadata = format.Stamped(to, nil, time.Now()).Metadata
	ending := bucket.Finalize
	if from.Appendable { // so that what is cached of it fits the copy
		ending = bucket.Leave
	}
	v, err := s.Append(target, bucket.Version{}).Flush(ctx, content, from.Size, ending)
	if err != nil {
		return nil, err
	}
	if !v.MayMatch(from.Version) {
		return nil, fmt.Errorf("the copy of %q: %w", from.Name, bucket.ErrChecksum)
	}
	return &bucket.Object{Name: to, Version: v}, nil
}
