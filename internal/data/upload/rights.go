package upload

import (
	"context"
	"errors"
	"fmt"
	"math"
	"path"
	"strings"
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

const (
	// keptGrants bounds the directories in which a right is remembered.
	keptGrants = 1024
	// noSuchGeneration makes a write fail its precondition, which the service checks after the caller's rights.
	noSuchGeneration = math.MaxInt64
)

// Right is what the commit of a file needs.
type Right uint8

// The rights.
const (
	ToCreate Right = iota
	ToReplace
)

type grant struct {
	dir   string
	right Right
}

// grants holds the rights that have been confirmed since the last refusal. It is nil before the first.
type grants struct {
	atomic.Pointer[lru.Cache[grant, struct{}]]
}

// NoteOutcome is told how a change to the bucket has ended.
func (r *Remote) NoteOutcome(err error) {
	if errors.Is(err, bucket.ErrPermission) {
		none, _ := lru.New[grant, struct{}](keptGrants) // it fails only for a size below 1
		r.grants.Store(none)
		if r.OnRefusal != nil {
			r.OnRefusal()
		}
	}
}

// CheckRights gives bucket.ErrPermission if a file could not be committed under name. Shells ignore the
// result of close, so after one refusal the open must tell them. Rights can differ by prefix and be granted at
// any time, so it asks the bucket, with requests that change nothing. Before any refusal it sends none.
func (r *Remote) CheckRights(ctx context.Context, name string, right Right) error {
	granted, wanted := r.grants.Load(), grant{path.Dir(name), right}
	if granted == nil || granted.Contains(wanted) {
		return nil
	}
	err := r.tryCreate(ctx, name)
	if right == ToReplace && errors.Is(err, bucket.ErrPrecondition) {
		err = r.Delete(ctx, bucket.Source{Name: name + "." + format.NewID(), Generation: noSuchGeneration})
	}
	switch {
	case errors.Is(err, bucket.ErrPermission):
		return fmt.Errorf("the file could not be stored: %w", err)
	case errors.Is(err, bucket.ErrPrecondition), errors.Is(err, bucket.ErrNotFound):
		granted.Add(wanted, struct{}{})
	}
	return nil
}

func (r *Remote) tryCreate(ctx context.Context, name string) (err error) {
	impossible := bucket.Target{Name: name, IfGeneration: noSuchGeneration}
	if r.Zonal {
		_, err = r.Append(impossible, bucket.Version{}).Flush(ctx, strings.NewReader(""), 0, bucket.Leave)
	} else {
		_, err = r.Put(ctx, impossible, strings.NewReader(""), bucket.Content{})
	}
	return err
}
