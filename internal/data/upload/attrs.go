package upload

import (
	"context"
	"maps"
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

// attributes keeps this file's own edits apart from its object's attributes, which another client may
// edit meanwhile. A commit writes the first over the second.
type attributes struct {
	stored      bucket.Attrs
	version     bucket.VersionID // that stored is of
	attrsID     bucket.AttrsID
	set         map[string]string
	removed     []string
	sniffedType string // what the stored bytes show, if that has been asked
}

// observe keeps the access control list if o shows none, as the reply to a change may not.
func (a *attributes) observe(o *bucket.Object) {
	acl := a.stored.ACL
	a.stored, a.version, a.attrsID = o.Attrs, o.VersionID, o.AttrsID
	if o.ACL == nil {
		a.stored.ACL = acl
	}
}

func (a *attributes) edit(p bucket.Patch) {
	if a.set == nil {
		a.set = map[string]string{}
	}
	maps.Copy(a.set, p.Set)
	a.removed = slices.DeleteFunc(a.removed, func(key string) bool {
		_, again := p.Set[key]
		return again
	})
	a.removed = append(a.removed, p.Remove...)
}

// xattrs returns those that have been set through this writer.
func (a *attributes) xattrs() map[string]string {
	set := format.Xattrs(a.set)
	for _, key := range a.removed {
		delete(set, key)
	}
	return set
}

func (a *attributes) edited() bool { return len(a.set)+len(a.removed) > 0 }

func (a *attributes) metadata() map[string]string {
	return bucket.Patch{Set: a.set, Remove: a.removed}.Applied(a.stored).Metadata
}

// Annotate changes the metadata that the next commit writes, and returns all of it. It changes
// nothing and returns nil if there is nothing to commit.
func (w *Writer) Annotate(ctx context.Context, p bucket.Patch) (metadata map[string]string, err error) {
	err = w.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer w.leave()
	if !w.Dirty() {
		w.tail.mtimePending = false // the caller's own patch holds a time
		if w.spooler.writesBack() { // no precondition would tell the next commit of it
			w.attrs.stored = p.Applied(w.attrs.stored)
		}
		return nil, nil
	}
	if _, setsTime := p.Set[format.KeyMtime]; setsTime {
		w.mtime.Store(format.Mtime(&bucket.Object{Attrs: bucket.Attrs{Metadata: p.Set}}))
	}
	w.attrs.edit(p)
	return w.attrs.metadata(), nil
}

// The methods below require the writer's lock.

func (w *Writer) target(to bucket.Stored) bucket.Target {
	t := bucket.Target{Name: to.Name, IfVersion: to.VersionID, Attrs: w.attrs.stored}
	if !w.NeverStored() && w.attrs.version == to.VersionID { // a new file takes nothing over from an object that it replaces
		t.IfAttrs = w.attrs.attrsID
	}
	t.Metadata = w.attrs.metadata()
	format.SetMtime(t.Metadata, w.Mtime())
	maps.Copy(t.Metadata, w.attrs.xattrs())
	w.describeContent(&t.Attrs, to.Name)
	return t
}

// correctAttrs gives a streamed object the attributes that it gained after its upload began. The
// bytes are safe by now, and a role may allow creating but not updating, so a failure is only logged.
func (w *Writer) correctAttrs(ctx context.Context, o *bucket.Object, sent, want bucket.Attrs) *bucket.Object {
	patch := bucket.Patch{Ref: bucket.Ref{Name: o.Name, VersionID: o.VersionID}, Set: want.Metadata}
	for key := range sent.Metadata {
		if _, wanted := want.Metadata[key]; !wanted {
			patch.Remove = append(patch.Remove, key)
		}
	}
	if headers(sent) != headers(want) {
		patch.Headers = &want
	}
	if !slices.Equal(sent.ACL, want.ACL) {
		patch.ACL = want.ACL
	}
	matters := want.Metadata
	if _, chosen := w.attrs.set[format.KeyMtime]; !chosen && w.bucket.Capabilities().PatchCopies && format.HasMtime(o) {
		matters = maps.Clone(matters)
		matters[format.KeyMtime] = sent.Metadata[format.KeyMtime] // the time of the last write is not worth a copy of the file
	}
	if patch.Headers == nil && patch.ACL == nil && maps.Equal(sent.Metadata, matters) {
		return o
	}
	patched, err := w.bucket.Patch(ctx, patch)
	if err != nil {
		w.spooler.opts.Log.Warn("the file is stored, with the time and attributes that it had when its upload began",
			"bucket", w.bucket.Name(), "object", o.Name, "error", err)
		return o
	}
	patched.Version = o.Becomes(patched.Version)
	return patched
}

func headers(a bucket.Attrs) [6]string {
	return [...]string{a.ContentType, a.ContentEncoding, a.ContentLanguage, a.ContentDisposition, a.CacheControl, a.CustomTime}
}
