package gcsclient

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
)

const (
	getPermission = "storage.objects.get"
	// probeName is looked up only to see whether the lookup is allowed.
	probeName = ".cistern-probe"
)

// place is what is known of a bucket, whichever protocol reaches it.
type place struct {
	name                string
	managedFolders      bool
	hierarchical, zonal atomic.Bool // learnt by Layout
}

func (p *place) learn(layout gcs.Layout) {
	p.hierarchical.Store(layout.Hierarchical)
	p.zonal.Store(layout.Zonal)
}

// listsFolders reports whether a shallow listing is to ask for empty folders.
func (p *place) listsFolders() bool { return p.managedFolders || p.hierarchical.Load() }

// protocol is the requests with which a place finds things out.
type protocol interface {
	gcs.API
	fetchLayout(ctx context.Context, prefix string) (gcs.Layout, error)
	// heldPermissions returns those of the wanted ones that the caller has on the whole bucket.
	heldPermissions(ctx context.Context, wanted []string) ([]string, error)
}

func (p *place) findLayout(ctx context.Context, via protocol, prefix string) (gcs.Layout, error) {
	layout, err := via.fetchLayout(ctx, prefix)
	if err == nil {
		p.learn(layout)
		return layout, nil
	}
	err = p.failed(ctx, "open", prefix, err)
	if unanswered(ctx, err) {
		return gcs.Layout{}, err
	}
	// The call needs the right to list, and an emulator may not know it and say so with any status.
	// A bucket that can be read all the same is taken to be flat.
	return gcs.Layout{}, p.checkReadable(ctx, via, prefix)
}

// unanswered reports whether err says nothing about the bucket or the caller's rights.
func unanswered(ctx context.Context, err error) bool {
	return err != nil && (errors.Is(err, bucket.ErrUnavailable) || ctx.Err() != nil)
}

// checkReadable returns nil if the bucket exists and the caller may list or get objects under prefix.
func (p *place) checkReadable(ctx context.Context, via protocol, prefix string) error {
	_, listErr := via.List(ctx, bucket.Query{Prefix: prefix, Limit: 1})
	if errors.Is(listErr, bucket.ErrNotFound) {
		return failf(bucket.ErrNotFound, "the bucket %q does not exist; check its name", p.name)
	}
	if !errors.Is(listErr, bucket.ErrPermission) {
		return listErr
	}
	allowed, err := p.mayGet(ctx, via, prefix)
	if allowed || err != nil {
		return err
	}
	return listErr
}

// mayGet asks in two ways. The service refuses a lookup of a missing object to a caller who may not
// list, while a test of permissions misses a right that is held under prefix only.
func (p *place) mayGet(ctx context.Context, via protocol, prefix string) (bool, error) {
	_, err := via.Stat(ctx, cmp.Or(prefix, probeName))
	if unanswered(ctx, err) {
		return false, err
	}
	if err == nil || errors.Is(err, bucket.ErrNotFound) {
		return true, nil
	}
	held, err := via.heldPermissions(ctx, []string{getPermission})
	err = p.failed(ctx, "open", prefix, err)
	if unanswered(ctx, err) {
		return false, err
	}
	return slices.Contains(held, getPermission), nil
}

func (h *handle) Layout(ctx context.Context, prefix string) (gcs.Layout, error) {
	return h.findLayout(ctx, h, prefix)
}

func (h *handle) fetchLayout(ctx context.Context, prefix string) (gcs.Layout, error) {
	call := h.api.Buckets.GetStorageLayout(h.name).Context(ctx)
	if prefix != "" {
		call.Prefix(prefix)
	}
	r, err := call.Do(h.callOptions...)
	if err != nil || r == nil {
		return gcs.Layout{}, cmp.Or(err, errEmptyReply)
	}
	hierarchical := r.HierarchicalNamespace != nil && r.HierarchicalNamespace.Enabled
	return gcs.Layout{Hierarchical: hierarchical, Zonal: r.LocationType == zonalLocation}, nil
}

func (h *handle) heldPermissions(ctx context.Context, wanted []string) ([]string, error) {
	held, err := h.api.Buckets.TestIamPermissions(h.name, wanted).Context(ctx).Do(h.callOptions...)
	if held == nil {
		return nil, err
	}
	return held.Permissions, nil
}
