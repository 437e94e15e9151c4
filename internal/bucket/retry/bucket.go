package retry

import (
	"context"
	"errors"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Wrap returns b with each call repeated as p allows.
func Wrap(b bucket.Bucket, p Policy) bucket.Bucket { return &retrier{next: b, policy: p} }

type retrier struct {
	next   bucket.Bucket
	policy Policy
}

func (r *retrier) Layout(ctx context.Context, prefix string) (bucket.Layout, error) {
	a := r.policy.reading("Layout")
	return fetch(ctx, &a, func(w *watchdog) (bucket.Layout, error) { return r.next.Layout(w.ctx, prefix) })
}

func (r *retrier) Terms(ctx context.Context) (bucket.Terms, error) {
	a := r.policy.reading("Terms")
	return fetch(ctx, &a, func(w *watchdog) (bucket.Terms, error) { return r.next.Terms(w.ctx) })
}

func (r *retrier) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	return r.stat(ctx, r.policy.reading("Stat"), name)
}

func (r *retrier) stat(ctx context.Context, a attempts, name string) (*bucket.Object, error) {
	return fetch(ctx, &a, func(w *watchdog) (*bucket.Object, error) { return r.next.Stat(w.ctx, name) })
}

func (r *retrier) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	a := r.policy.reading("List")
	return fetch(ctx, &a, func(w *watchdog) (*bucket.Page, error) { return r.next.List(w.ctx, q) })
}

func (r *retrier) Compose(ctx context.Context, t bucket.Target, sources []bucket.Source, c bucket.Content) (*bucket.Object, error) {
	a := r.policy.writing("Compose")
	o, err := fetch(ctx, &a, func(w *watchdog) (*bucket.Object, error) { return r.next.Compose(w.ctx, t, sources, c) })
	if a.mayBeOwn(err, bucket.ErrPrecondition, bucket.ErrNotFound) {
		return r.findOwn(ctx, bucket.WriteOf(t, c), err)
	}
	return o, err
}

// Patch leaves the generation alone, so its repeat cannot fail against it.
func (r *retrier) Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
	a := r.policy.writing("Patch")
	return fetch(ctx, &a, func(w *watchdog) (*bucket.Object, error) { return r.next.Patch(w.ctx, p) })
}

func (r *retrier) Move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	a := r.policy.writing("Move")
	o, err := fetch(ctx, &a, func(w *watchdog) (*bucket.Object, error) { return r.next.Move(w.ctx, m) })
	if !a.mayBeOwn(err, bucket.ErrPrecondition, bucket.ErrNotFound) {
		return o, err
	}
	// While the source remains, a like object at the destination is someone else's.
	source, statErr := r.lookUp(ctx, m.Name)
	if statErr != nil {
		return nil, statErr
	}
	if source != nil && source.Generation == m.Generation {
		return nil, err
	}
	return r.findOwn(ctx, bucket.Write{Target: bucket.Target{Name: m.To, IfGeneration: m.IfGeneration}, Result: m.Version}, err)
}

func (r *retrier) Delete(ctx context.Context, s bucket.Source) error {
	a := r.policy.writing("Delete")
	err := a.run(ctx, func(w *watchdog) error { return r.next.Delete(w.ctx, s) })
	if a.mayBeOwn(err, bucket.ErrNotFound, bucket.ErrPrecondition) {
		return nil // either way, that generation is gone
	}
	return err
}

// lookUp returns the live object or nil. It settles a write, so it has a write's deadline.
func (r *retrier) lookUp(ctx context.Context, name string) (*bucket.Object, error) {
	o, err := r.stat(ctx, r.policy.begin("Stat", r.policy.WriteDeadline, r.policy.StallTimeout), name)
	if errors.Is(err, bucket.ErrNotFound) {
		return nil, nil
	}
	return o, err
}

// findOwn returns the live object if w made it, or else refusal.
func (r *retrier) findOwn(ctx context.Context, w bucket.Write, refusal error) (*bucket.Object, error) {
	live, err := r.lookUp(ctx, w.Name)
	if err != nil {
		return nil, err
	}
	if !w.Landed(live) {
		return nil, refusal
	}
	live.Presumed = true
	return live, nil
}

func (r *retrier) StatFolder(ctx context.Context, name string) (time.Time, error) {
	a := r.policy.reading("StatFolder")
	return fetch(ctx, &a, func(w *watchdog) (time.Time, error) { return r.next.StatFolder(w.ctx, name) })
}

func (r *retrier) CreateFolder(ctx context.Context, name string) error {
	a := r.policy.writing("CreateFolder")
	err := a.run(ctx, func(w *watchdog) error { return r.next.CreateFolder(w.ctx, name) })
	if a.mayBeOwn(err, bucket.ErrExists) {
		return nil
	}
	return err
}

func (r *retrier) DeleteFolder(ctx context.Context, name string) error {
	a := r.policy.writing("DeleteFolder")
	err := a.run(ctx, func(w *watchdog) error { return r.next.DeleteFolder(w.ctx, name) })
	if a.mayBeOwn(err, bucket.ErrNotFound) {
		return nil
	}
	return err
}

func (r *retrier) RenameFolder(ctx context.Context, from, to string) error {
	a := r.policy.writing("RenameFolder")
	err := a.run(ctx, func(w *watchdog) error {
		// A large rename takes as long as it takes. Each answered poll shows that it has not stalled.
		return r.next.RenameFolder(bucket.WithProgress(w.ctx, w.feed), from, to)
	})
	if !a.mayBeOwn(err, bucket.ErrNotFound, bucket.ErrExists) {
		return err
	}
	switch _, statErr := r.StatFolder(ctx, from); {
	case statErr == nil:
		return err
	case !errors.Is(statErr, bucket.ErrNotFound):
		return statErr
	}
	_, err = r.StatFolder(ctx, to)
	return err
}
