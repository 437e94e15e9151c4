package gcs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
)

var errRetained = errors.New("the bucket keeps every object for a time, so a temporary one could not be removed")

// multipart is a multipart upload of the XML API. Its parts are no objects, so they fire no trigger and meet no
// soft delete. It takes no precondition, and so it can only make a temporary object.
type multipart struct {
	api  API
	id   bucket.Multipart
	data io.ReaderAt

	mu    sync.Mutex
	etags map[int]string
}

// beginMultipart fails unless the result could be moved into place, and whatever a crash leaves could be removed.
func (s *store) beginMultipart(ctx context.Context, temp bucket.Target, data io.ReaderAt) (*multipart, error) {
	m := &multipart{api: s.API, id: bucket.Multipart{Name: temp.Name}, data: data, etags: map[int]string{}}
	absent := bucket.Ref{Name: temp.Name, VersionID: noSuchGeneration}
	var checks errgroup.Group
	checks.Go(func() error { return s.checkRetention(ctx) })
	// The service checks a caller's rights before it looks for the object, so these three change nothing.
	checks.Go(func() error { return allowed(s.Delete(ctx, absent)) })
	checks.Go(func() error {
		_, err := s.Patch(ctx, bucket.Patch{Ref: absent})
		return allowed(err)
	})
	checks.Go(func() error {
		_, err := s.Move(ctx, bucket.Move{Name: temp.Name, Version: bucket.Version{VersionID: noSuchGeneration}, To: bucket.NewTempName(temp.Name)})
		return allowed(err)
	})
	checks.Go(func() (err error) {
		m.id.ID, err = s.StartMultipart(ctx, temp)
		return err
	})
	err := checks.Wait()
	if err == nil {
		err = s.temps.MarkUpload(ctx, m.id)
	}
	if err == nil && s.retains.Load() { // the marker has shown it
		err = errRetained
	}
	if err != nil && m.id.ID != "" {
		cleaning, cancel := context.WithTimeout(context.WithoutCancel(ctx), bucket.CleanUpTimeout)
		defer cancel()
		s.temps.RemoveUpload(cleaning, m.id)
	}
	return m, err
}

func allowed(err error) error { return bucket.Unless(err, bucket.ErrNotFound, bucket.ErrPrecondition) }

// checkRetention asks until it has had an answer. The roles for objects may not get the bucket, but its policy shows on any object.
func (s *store) checkRetention(ctx context.Context) error {
	if !s.retentionKnown.Load() {
		retains, err := s.Retains(ctx)
		if errors.Is(err, bucket.ErrPermission) {
			retains, err = s.anObjectIsRetained(ctx)
		}
		if err != nil {
			return err
		}
		s.retains.CompareAndSwap(false, retains)
		s.retentionKnown.Store(true)
	}
	if s.retains.Load() {
		return errRetained
	}
	return nil
}

func (s *store) anObjectIsRetained(ctx context.Context) (bool, error) {
	page, err := s.List(ctx, bucket.Query{Prefix: s.opts.Root, Limit: 1})
	if err != nil || len(page.Objects) == 0 {
		return false, bucket.Unless(err, bucket.ErrPermission)
	}
	o, err := s.Stat(ctx, page.Objects[0].Name)
	return err == nil && o.Retained, bucket.Unless(err, bucket.ErrNotFound, bucket.ErrPermission)
}

func (m *multipart) send(ctx context.Context, p bucket.Part) error {
	etag, err := m.api.SendPart(ctx, m.id, m.data, p)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.etags[p.Index] = etag
	return err
}

func (m *multipart) finish(ctx context.Context, t bucket.Target, c bucket.Content) (*bucket.Object, error) {
	var etags []string
	for p := range bucket.Parts(0, 0, c.Size) {
		etags = append(etags, m.etags[p.Index])
	}
	generation, err := m.api.CompleteMultipart(ctx, m.id, etags)
	if err == nil && generation != 0 {
		return &bucket.Object{Name: t.Name, Version: bucket.Version{VersionID: generation}}, nil
	}
	if bucket.Unless(err, bucket.ErrNotFound) != nil {
		return nil, err
	}
	// An attempt whose reply was lost may have completed it.
	o, err := m.api.Stat(ctx, t.Name)
	if err != nil {
		return nil, fmt.Errorf("the parts of %q: %w", t.Name, err)
	}
	return o, nil
}

// abort is left to bucket.Temps, which tries again after a failure.
func (*multipart) abort(context.Context) {}
