package prefetch

import (
	"context"

	"github.com/cistern-fs/cistern/internal/data/content"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// Scope is the tree under Dir in one bucket.
type Scope struct {
	Tree    *index.Tree
	Content *content.Bucket
	Dir     string
}

// Each lists the scope and visits its files, from several goroutines.
func (s Scope) Each(ctx context.Context, purpose index.Purpose, visit func(*content.Object) error) error {
	return s.Tree.Scan(ctx, s.Dir, purpose, s.files(visit))
}

func (s Scope) files(visit func(*content.Object) error) index.Visit {
	return func(dir string, entries []index.Entry) error {
		for i := range entries {
			if entries[i].Kind != index.File {
				continue
			}
			err := visit(Object(s.Content, dir, &entries[i]))
			if err != nil {
				return err
			}
		}
		return nil
	}
}
