package gcsclient

import (
	"context"
	"unicode/utf8"

	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// checkName refuses the names that would not arrive as they are: in a URL the first three
// address something else, and JSON would repair the last into another name.
func checkName(name string) error {
	if name == "" || name == "." || name == ".." || !utf8.ValidString(name) {
		return failf(bucket.ErrInvalid, "%q is not a valid object name", name)
	}
	return nil
}

func (h *handle) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	return h.statAndMeasure(ctx, h, name)
}

func (h *handle) stat(ctx context.Context, name string) (*bucket.Object, error) {
	r, err := h.api.Objects.Get(h.name, name).Projection("full").Fields(objectFields + ",acl(entity,role)").Context(ctx).Do(h.callOptions...)
	if err != nil {
		return nil, err
	}
	return h.fromResource(r)
}

func (h *handle) Compose(ctx context.Context, t bucket.Target, sources []bucket.Ref, c bucket.Content) (*bucket.Object, error) {
	if err := checkName(t.Name); err != nil {
		return nil, h.describe("compose", t.Name, err)
	}
	req := &raw.ComposeRequest{Destination: toResource(t)}
	for _, s := range sources {
		req.SourceObjects = append(req.SourceObjects, &raw.ComposeRequestSourceObjects{Name: s.Name, Generation: int64(s.VersionID)})
	}
	call := h.api.Objects.Compose(h.name, t.Name, req).IfGenerationMatch(int64(t.IfVersion))
	if t.IfAttrs != 0 {
		call.IfMetagenerationMatch(int64(t.IfAttrs))
	}
	if t.KMSKey != "" {
		call.KmsKeyName(t.KMSKey)
	}
	r, err := call.Fields(objectFields).Context(ctx).Do(h.callOptions...)
	if err != nil {
		return nil, h.failed(ctx, "compose", t.Name, err)
	}
	o, err := h.written(r, c)
	return o, h.failed(ctx, "compose", t.Name, err)
}

func (h *handle) Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
	if err := checkName(p.Name); err != nil {
		return nil, h.describe("update", p.Name, err)
	}
	r, err := h.api.Objects.Patch(h.name, p.Name, toChange(p)).IfGenerationMatch(int64(p.VersionID)).
		Fields(objectFields).Context(ctx).Do(h.callOptions...)
	if err != nil {
		return nil, h.failed(ctx, "update", p.Name, err)
	}
	o, err := h.fromResource(r)
	return o, h.failed(ctx, "update", p.Name, err)
}

func (h *handle) Move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	for _, name := range []string{m.Name, m.To} {
		if err := checkName(name); err != nil {
			return nil, h.describe("move", m.Name, err)
		}
	}
	r, err := h.api.Objects.Move(h.name, m.Name, m.To).IfSourceGenerationMatch(int64(m.VersionID)).IfGenerationMatch(int64(m.IfVersion)).
		Fields(objectFields).Context(ctx).Do(h.callOptions...)
	if err != nil {
		return nil, h.failed(ctx, "move", m.Name, err)
	}
	o, err := h.fromResource(r)
	if err != nil {
		return nil, h.failed(ctx, "move", m.Name, err)
	}
	o.Version = m.Becomes(o.Version)
	return o, nil
}

// Delete gives the generation as a precondition. Naming it as well bypasses a bucket's versioning.
func (h *handle) Delete(ctx context.Context, s bucket.Ref) error {
	if err := checkName(s.Name); err != nil {
		return h.describe("delete", s.Name, err)
	}
	call := h.api.Objects.Delete(h.name, s.Name).IfGenerationMatch(int64(s.VersionID))
	if s.Disposable {
		call.Generation(int64(s.VersionID))
	}
	return h.failed(ctx, "delete", s.Name, call.Context(ctx).Do(h.callOptions...))
}
