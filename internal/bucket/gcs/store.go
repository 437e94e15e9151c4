package gcs

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"math"
	"strings"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

const (
	// StreamsIfFree is the value of Options.Streams that uses defaultStreams where parts cost nothing.
	StreamsIfFree  = -1
	defaultStreams = 8
	// termsTimeout is how long the first large write waits to hear whether they do.
	termsTimeout  = 2 * time.Second
	standardClass = "STANDARD"
	// noSuchGeneration makes a write fail its precondition, which the service checks after the caller's rights.
	noSuchGeneration = math.MaxInt64
)

// Options describes a bucket.
type Options struct {
	Name         string
	Root         string // of the mount: "" or "a/b/"
	Capabilities bucket.Capabilities
	Streams      int // of a large upload; below 2 it is one, unless it is StreamsIfFree
	Log          *slog.Logger
}

type store struct {
	API
	opts  Options
	zonal bool
	temps *bucket.Temps

	askTerms  sync.Once
	freeParts bool
}

// New returns the bucket that api leads to. It repeats no request, so api should be Reliable.
func New(api API, opts Options) bucket.Bucket {
	s := &store{API: api, opts: opts, zonal: opts.Capabilities.Append}
	s.temps = &bucket.Temps{Bucket: s, Dir: opts.Root + bucket.TempDir, Log: opts.Log}
	s.temps.PutEmpty = func(ctx context.Context, name string, metadata map[string]string) (bucket.VersionID, error) {
		return s.putEmpty(ctx, format.Stamped(name, metadata, time.Now()))
	}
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
	return o.VersionID, nil
}

func (s *store) CheckCreate(ctx context.Context, name string) error {
	_, err := s.putEmpty(ctx, bucket.Target{Name: name, IfVersion: noSuchGeneration})
	return bucket.Unless(err, bucket.ErrPrecondition, bucket.ErrNotFound)
}

func (s *store) NewUpload(spec bucket.UploadSpec) bucket.Upload {
	switch {
	case s.zonal:
		return s.newStaged(spec)
	case spec.Base.Size > 0 || spec.Streams > 1:
		return s.newComposite(spec)
	}
	return &direct{api: s.API, data: spec.Data, target: spec.Target}
}

func (s *store) Streams(ctx context.Context, attrs bucket.Attrs) int {
	switch {
	case s.zonal:
		return 1
	case s.opts.Streams != StreamsIfFree:
		return max(s.opts.Streams, 1)
	case attrs.StorageClass != "" && attrs.StorageClass != standardClass:
		return 1
	}
	s.askTerms.Do(func() { s.freeParts = s.partsAreFree(ctx) })
	if s.freeParts {
		return defaultStreams
	}
	return 1
}

// partsAreFree reports whether temporary objects can be made and removed, and then are billed no more.
func (s *store) partsAreFree(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, termsTimeout)
	defer cancel()
	terms, err := s.Terms(ctx)
	if err != nil || terms != (Terms{StorageClass: standardClass}) {
		return false
	}
	probe := bucket.Ref{Name: s.temps.Dir + bucket.NewID(), Disposable: true}
	probe.VersionID, err = s.temps.PutEmpty(ctx, probe.Name, nil)
	return err == nil && s.Delete(ctx, probe) == nil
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
