package writeback

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/streams"
)

// putAttempts covers an upload that was damaged on its way, one whose parts were lost, and edits of the attributes by another client.
const putAttempts = 4

// put stores a change's content.
func (a *attempt) put() (o *bucket.Object, err error) {
	target := bucket.Target{Name: a.Name, IfVersion: a.Replaces, IfAttrs: a.IfAttrs, Attrs: decodeAttrs(a.Attrs)}
	data := &localContent{files: &a.q.files, segments: a.Segments}
	defer data.close()
	if a.repeat { // its content may be large, and may be there already or meet the same conflict
		o, err = a.examine(&target)
		if o != nil || bucket.Unless(err, bucket.ErrPermission) != nil {
			return o, err
		}
	}
	for range putAttempts {
		o, err = a.upload(target, data)
		if errors.Is(err, bucket.ErrTryPlain) {
			o, err = a.uploadPlainly(target, data)
		}
		if errors.Is(err, bucket.ErrChecksum) && a.verify(data) != nil {
			return nil, errDamaged
		}
		if errors.Is(err, bucket.ErrChecksum) {
			continue
		}
		if !bucket.IsAny(err, bucket.ErrPrecondition, bucket.ErrNotFound) {
			break
		}
		live, conflict := a.examine(&target)
		if errors.Is(conflict, bucket.ErrPermission) { // a role that may not look has its answer already
			break
		}
		if live != nil || conflict != nil {
			return live, conflict
		}
	}
	return o, err
}

// examine looks at what has the name. It returns that object if it stands for this change, and an error if it is in conflict.
// Otherwise the put can be sent, and takes up the metadata that another client has added.
func (a *attempt) examine(target *bucket.Target) (*bucket.Object, error) {
	live, err := a.q.remote.Stat(a.ctx, a.Name)
	switch {
	case errors.Is(err, bucket.ErrNotFound) && a.Replaces == 0:
		return nil, nil
	case errors.Is(err, bucket.ErrNotFound):
		return nil, fmt.Errorf("removed, and so %w", bucket.ErrPrecondition)
	case err != nil:
		return nil, err
	case live.VersionID == a.Replaces:
		if target.IfAttrs != 0 && target.IfAttrs != live.AttrsID {
			target.IfAttrs, target.Metadata = live.AttrsID, withOthers(target.Metadata, live.Metadata)
		}
		return nil, nil
	}
	compared, err := bucket.ForComparing(a.ctx, a.q.remote, live, a.version().Content())
	if bucket.Unless(err, bucket.ErrNotFound) != nil {
		return nil, err
	}
	if err != nil || !a.isResult(compared, *target) {
		return nil, bucket.ErrPrecondition
	}
	live.Presumed = true
	return live, nil
}

// isResult reports whether live is this change's own object, or one that is as good.
func (a *attempt) isResult(live *bucket.Object, target bucket.Target) bool {
	content := a.version().Content()
	theirs, _ := format.Symlink(live)
	ours, _ := format.Symlink(a.object())
	return bucket.WriteOf(target, content).Landed(live) || theirs == ours && live.Holds(content)
}

func withOthers(own, others map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, format.Xattrs(others))
	maps.Copy(all, own)
	return all
}

// verify reads the content that the queue has, and compares it with its checksum.
func (a *attempt) verify(data io.ReaderAt) error {
	length := a.Size - a.BaseSize
	sum, err := checksum.OfReader(io.NewSectionReader(data, a.BaseSize, length))
	if err == nil && checksum.Join(a.BaseChecksum, sum, length) != a.Checksum {
		err = errDamaged
	}
	return err
}

func (a *attempt) base() bucket.Stored {
	return bucket.Stored{Name: a.From, Version: bucket.Version{VersionID: a.FromVersion, Size: a.BaseSize, Checksum: a.BaseChecksum, ChecksumKind: bucket.CRC32C}}
}

func (a *attempt) upload(target bucket.Target, data io.ReaderAt) (*bucket.Object, error) {
	spec := bucket.UploadSpec{Target: target, Data: data, Parallel: a.Size-a.BaseSize >= bucket.PartsFrom && a.q.opts.PartsPerFile > 1}
	if a.From != "" {
		spec.Base = a.base
	}
	u := a.q.remote.NewUpload(spec)
	defer a.close(u)
	if spec.Parallel {
		err := a.sendParts(u, data)
		if err != nil {
			return nil, err
		}
	}
	return u.Commit(a.ctx, target, a.version().Content())
}

func (a *attempt) close(u bucket.Upload) {
	cleaning, cancel := context.WithTimeout(context.WithoutCancel(a.ctx), bucket.CleanUpTimeout)
	defer cancel()
	u.Close(cleaning)
}

// sendParts leaves all to the commit if the store takes one part at a time.
func (a *attempt) sendParts(u bucket.Upload, data io.ReaderAt) error {
	manner, err := u.Begin(a.ctx)
	if err != nil || !manner.Parallel {
		return err
	}
	parts, ctx := errgroup.WithContext(a.ctx)
	parts.SetLimit(a.q.opts.PartsPerFile)
	for p := range bucket.Parts(a.BaseSize, a.BaseSize, a.Size) {
		p.Length = min(p.Length, a.Size-p.Offset)
		slot, err := a.q.parts.Acquire(ctx, streams.Normal)
		if err != nil {
			return cmp.Or(parts.Wait(), err)
		}
		parts.Go(func() (err error) {
			defer slot.Release()
			p.CRC32C, err = checksum.OfReader(io.NewSectionReader(data, p.Offset, p.Length))
			if err == nil {
				err = u.Send(bucket.OnThrottled(ctx, slot.Throttled), p)
			}
			if err == nil {
				slot.Moved(p.Length)
			}
			return err
		})
	}
	return parts.Wait()
}

// uploadPlainly sends all of the object in order, for a bucket that has refused to make it from parts.
func (a *attempt) uploadPlainly(target bucket.Target, data *localContent) (*bucket.Object, error) {
	whole := &localContent{files: data.files, segments: data.segments}
	defer whole.close()
	if a.BaseSize > 0 {
		start, err := a.downloadBase()
		if err != nil {
			return nil, err
		}
		defer a.q.releaseSegments([]segment{start})
		whole.segments = append([]segment{start}, data.segments...)
	}
	return bucket.Put(a.ctx, a.q.remote, target, whole, a.version().Content())
}

// downloadBase needs no check, since the bucket compares the whole with its checksum. The caller releases the result.
func (a *attempt) downloadBase() (segment, error) {
	q := a.q
	body, err := q.remote.Read(a.ctx, bucket.Range{Name: a.From, VersionID: a.FromVersion, Length: a.BaseSize})
	if err != nil {
		return segment{}, err
	}
	defer body.Close()
	q.mu.Lock()
	s := q.files.reserve(nil, 0, a.BaseSize, false)
	q.mu.Unlock()
	file, err := os.Create(q.files.path(s.File))
	if err == nil {
		_, err = io.Copy(file, body)
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		q.releaseSegments([]segment{s})
	}
	return s, err
}
