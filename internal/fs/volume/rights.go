package volume

import (
	"context"
	"errors"
	"fmt"
	"path"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// keptGrants bounds the directories in which a right is remembered.
const keptGrants = 1024

// Right is what the commit of a file needs.
type Right uint8

// These are the rights that a commit can need.
const (
	ToCreate Right = iota
	ToReplace
)

type grant struct {
	dir   string
	right Right
}

// NoteOutcome takes the result of a change to the bucket. After a refusal, every right must be confirmed again.
func (v *Volume) NoteOutcome(err error) {
	if !errors.Is(err, bucket.ErrPermission) {
		return
	}
	none, _ := lru.New[grant, struct{}](keptGrants) // It fails only for a size below 1.
	v.grants.Store(none)
	if proofs := v.Content.Proofs; proofs != nil {
		proofs.Refused(v.Root)
	}
}

// CheckRights returns bucket.ErrPermission if a file could not be committed under name. Shells ignore the
// result of close, so after one refusal the open must tell them. Rights can differ by prefix and be granted at
// any time, so it asks the bucket, with requests that change nothing. Before any refusal it sends none.
func (v *Volume) CheckRights(ctx context.Context, name string, right Right) error {
	granted, wanted := v.grants.Load(), grant{path.Dir(name), right}
	if granted == nil || granted.Contains(wanted) {
		return nil
	}
	err := v.Bucket.CheckCreate(ctx, name)
	if err == nil && right == ToReplace {
		absent := bucket.Ref{Name: bucket.NewTempName(name), VersionID: 1}
		err = bucket.Unless(v.Bucket.Delete(ctx, absent), bucket.ErrPrecondition, bucket.ErrNotFound)
	}
	if errors.Is(err, bucket.ErrPermission) {
		return fmt.Errorf("the file could not be stored: %w", err)
	}
	if err == nil {
		granted.Add(wanted, struct{}{})
	}
	return nil
}
