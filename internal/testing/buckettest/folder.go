package buckettest

import (
	"context"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// folderOf returns name up to its last slash, which for a folder is the whole name.
func folderOf(name string) string { return name[:strings.LastIndexByte(name, '/')+1] }

func parentOf(folder string) string { return folderOf(strings.TrimSuffix(folder, "/")) }

// makeFolders adds a folder and its parents to a hierarchical bucket. It requires b.mu.
func (b *Bucket) makeFolders(name string) {
	for ; b.Hierarchical && name != ""; name = parentOf(name) {
		if !b.hasFolder(name) {
			b.folders[name] = time.Now()
		}
	}
}

// hasFolder requires b.mu.
func (b *Bucket) hasFolder(name string) bool { return !b.folders[name].IsZero() }

// runOnFolder is run for a request that only a hierarchical bucket serves.
func (b *Bucket) runOnFolder(ctx context.Context, m Method, name string, effect func() error) error {
	return b.run(ctx, Request{Method: m, Name: name}, func() error {
		if !b.Hierarchical {
			return bucket.ErrInvalid
		}
		return effect()
	})
}

func validFolder(name string) bool { return validName(name) && strings.HasSuffix(name, "/") }

// StatFolder implements gcs.API.
func (b *Bucket) StatFolder(ctx context.Context, name string) (created time.Time, err error) {
	err = b.runOnFolder(ctx, StatFolder, name, func() error {
		if !b.hasFolder(name) {
			return bucket.ErrNotFound
		}
		created = b.folders[name]
		return nil
	})
	return created, err
}

// CreateFolder implements gcs.API. It also creates missing parents.
func (b *Bucket) CreateFolder(ctx context.Context, name string) error {
	return b.runOnFolder(ctx, CreateFolder, name, func() error {
		if !validFolder(name) {
			return bucket.ErrInvalid
		}
		if b.hasFolder(name) {
			return bucket.ErrExists
		}
		b.makeFolders(name)
		return nil
	})
}

// DeleteFolder implements gcs.API.
func (b *Bucket) DeleteFolder(ctx context.Context, name string) error {
	return b.runOnFolder(ctx, DeleteFolder, name, func() error {
		if !b.hasFolder(name) {
			return bucket.ErrNotFound
		}
		if len(namesUnder(b.objects, name)) > 0 || len(namesUnder(b.folders, name)) > 1 {
			return bucket.ErrNotEmpty
		}
		delete(b.folders, name)
		return nil
	})
}

// RenameFolder implements gcs.API. The objects keep their generations.
func (b *Bucket) RenameFolder(ctx context.Context, from, to string) error {
	return b.runOnFolder(ctx, RenameFolder, from, func() error {
		switch {
		case !b.hasFolder(from), parentOf(to) != "" && !b.hasFolder(parentOf(to)):
			return bucket.ErrNotFound
		case b.hasFolder(to):
			return bucket.ErrExists
		case !validFolder(to), strings.HasPrefix(to, from):
			return bucket.ErrInvalid
		}
		for _, name := range namesUnder(b.folders, from) {
			b.folders[to+name[len(from):]] = b.folders[name]
			delete(b.folders, name)
		}
		for _, name := range namesUnder(b.objects, from) {
			moved := *b.objects[name]
			moved.Name = to + name[len(from):]
			delete(b.objects, name)
			b.objects[moved.Name] = &moved
		}
		return nil
	})
}

func namesUnder[V any](table map[string]V, prefix string) []string {
	var names []string
	for name := range table {
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
	}
	return names
}
