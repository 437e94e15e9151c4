package upload

import (
	"context"
	"errors"
	"fmt"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

const (
	// sendAttempts covers an upload that was damaged on its way, and one whose session or parts were lost.
	sendAttempts = 3
	// maxEdits is how often in a row a commit gives way to another client's edit of the attributes.
	maxEdits = 8
)

// Publish is told of each version that a commit finds to be the file's, before any other call
// goes on. If current is false it lacks the latest changes.
type Publish func(o *bucket.Object, current bool)

// commit is one call of Commit.
type commit struct {
	*Writer
	ctx     context.Context
	publish Publish
	uploads []bucket.Upload // that may have left something in the service
}

// Commit makes the file's content its object's. The file must not be renamed meanwhile. After
// bucket.ErrPrecondition, only a commit of the very bytes that the other client wrote can succeed.
func (w *Writer) Commit(ctx context.Context, publish Publish) error {
	err := w.enter(ctx)
	if err != nil {
		return err
	}
	c := &commit{Writer: w, ctx: ctx, publish: publish}
	err = c.perform()
	w.leave()
	c.cleanUp(err)
	return err
}

// cleanUp removes what the uploads have left in the service. It does not wait in an outage.
func (c *commit) cleanUp(outcome error) {
	if len(c.uploads) == 0 {
		return
	}
	wait := c.spooler.CleanUp(func(ctx context.Context) {
		for _, s := range c.uploads {
			s.Close(ctx)
		}
	})
	if !errors.Is(outcome, bucket.ErrUnavailable) && c.ctx.Err() == nil {
		wait()
	}
}

func (c *commit) perform() error {
	if !c.Dirty() || c.file.Stored().Name == "" {
		return nil
	}
	o, err := c.store()
	if errors.Is(err, bucket.ErrNotFound) {
		err = fmt.Errorf("%w: %w", bucket.ErrPrecondition, err)
	}
	if err != nil {
		c.publishOnDisk()
		c.rescue(err)
		if c.currentState() == streamOnly {
			c.end(lost, err)
		}
		return err
	}
	c.publish(o, true)
	c.neverStored.Store(false)
	c.tail.written = true
	if c.tail.of.VersionID != o.VersionID {
		c.tail.drop()
		c.tail.mtimePending = false
	}
	c.apply(committed)
	if c.spool != nil {
		c.spool.dropRescued()
	}
	if len(c.freed) > 0 {
		c.spooledFrom = c.freed.end()
	}
	c.attrs, c.exclusive, c.unconfirmed = attributes{stored: c.attrs.stored}, false, nil
	c.attrs.observe(o)
	c.sendFrom(c.appendOffset(o.Version))
	return nil
}

// rescue keeps the content of a commit that has failed. After a conflict, a file that has passed the spool is
// whole only in the service, and so it is kept there, beside the other client's object.
func (c *commit) rescue(reason error) {
	if c.spoolHasAll() || !c.Movable() || len(c.uploads) == 0 || !errors.Is(reason, bucket.ErrPrecondition) {
		c.Rescue(reason)
		return
	}
	name := c.file.Stored().Name
	beside := c.target(bucket.Stored{Name: bucket.NewRescuedName(name)})
	content, err := c.content()
	if err == nil {
		_, err = c.uploads[0].Commit(c.ctx, beside, content)
	}
	if err != nil {
		c.Rescue(reason)
		return
	}
	c.spooler.opts.Log.Error("the file was not stored under its name; it was too large for the disk, so its content is kept in the bucket",
		"bucket", c.bucket.Name(), "object", name, "error", reason, "kept", beside.Name)
}

func (c *commit) store() (*bucket.Object, error) {
	o, err := c.confirmEarlier()
	if o != nil || err != nil {
		return o, err
	}
	if c.origin != nil && c.spooledFrom > c.appendAt { // only whole objects can be copied
		err = c.spoolAll(c.ctx)
	}
	if err != nil {
		return nil, err
	}
	o, err = c.send()
	if !errors.Is(err, bucket.ErrTryPlain) || !c.spoolHasAll() {
		return o, err
	}
	spoolErr := c.spoolAll(c.ctx)
	if spoolErr != nil {
		return nil, err
	}
	c.plainOnly = true
	return c.send()
}

// confirmEarlier finds out whether a commit that failed has landed, so that this one does not take
// it for another client's. It returns that commit's object if the file has not changed since.
func (c *commit) confirmEarlier() (*bucket.Object, error) {
	earlier, to := c.unconfirmed, c.file.Stored()
	if earlier == nil || earlier.Name != to.Name || !c.spoolHasAll() {
		return nil, nil
	}
	live, err := c.bucket.Stat(c.ctx, to.Name)
	// A role that may not look can still send, under the precondition.
	if err != nil || !earlier.Landed(live) {
		return nil, bucket.Unless(err, bucket.ErrNotFound, bucket.ErrPermission)
	}
	compared, err := bucket.ForComparing(c.ctx, c.bucket, live, earlier.Result.Content())
	if err != nil || !earlier.Landed(compared) {
		return nil, bucket.Unless(err, bucket.ErrNotFound, bucket.ErrPermission)
	}
	c.attrs.observe(live)
	c.presumed.Store(true)
	content, err := c.content()
	if err == nil && compared.Holds(content) {
		c.abortStream()
		return c.correctAttrs(c.ctx, live, live.Attrs, c.target(to).Attrs), nil
	}
	if live.VersionID != to.VersionID {
		c.publish(live, false)
	}
	c.neverStored.Store(false)
	return nil, c.spoolAll(c.ctx)
}

// spoolAll makes the next send independent of the stored object. It requires the writer's lock.
func (w *Writer) spoolAll(ctx context.Context) error {
	if w.spool == nil {
		return nil
	}
	err := w.spoolStored(ctx, w.spooledFrom, w.spool.write)
	if err != nil {
		_ = w.spool.punch(0, w.spooledFrom)
		return err
	}
	w.spooledFrom = 0
	w.sendFrom(0)
	return nil
}

// content returns the size and checksum of the whole file.
func (c *commit) content() (bucket.Content, error) {
	sent := span{c.appendAt, c.Size()}
	sum, err := c.sums.of(sent, c.spool)
	if err != nil {
		return bucket.Content{}, fmt.Errorf("%w: %w", ErrSpool, err)
	}
	if c.appendAt > 0 {
		sum = checksum.Join(c.base().Stored().Checksum, sum, sent.length())
	}
	return bucket.Content{Size: c.Size(), CRC32C: sum}, nil
}

func (c *commit) send() (o *bucket.Object, err error) {
	to := c.file.Stored()
	content, err := c.content()
	if err != nil {
		return nil, err
	}
	c.abortStreamIfMisnamed()
	if c.spooler.writesBack() && c.spoolHasAll() {
		c.abortStream()
	}
	for range sendAttempts {
		if c.stream == nil && !c.spoolHasAll() {
			return nil, fmt.Errorf("%w: %w", errStreamedAway, err)
		}
		var s bucket.Upload
		streamed := c.stream != nil
		s, err = c.sendParts(to)
		if err == nil {
			streamed = false
			to, err = c.refresh(s, to, content.Size)
			if err != nil {
				return nil, err
			}
			o, err = c.finish(s, to, content)
		}
		// What ended a stream may have passed since.
		again := bucket.IsAny(err, bucket.ErrChecksum, bucket.ErrNotFound) || streamed && !bucket.IsAny(err, bucket.ErrUnavailable, bucket.ErrTryPlain)
		if !again || c.ctx.Err() != nil {
			break
		}
	}
	return o, err
}

// sendParts returns an upload that is ready for its Commit.
func (c *commit) sendParts(to bucket.Stored) (bucket.Upload, error) {
	if c.stream == nil && (!c.isLarge() || c.extendsInPlace()) {
		whole := c.newUpload(to, false)
		c.uploads = append(c.uploads, whole)
		return whole, nil
	}
	if c.stream == nil {
		c.startStream(to, finishing, true)
	}
	s := c.stream
	c.stream, c.uploads = nil, append(c.uploads, s.upload)
	err := s.finish(c.ctx, c.Size(), c.freed)
	if err == nil && s.misnamed(to) { // it had not begun when the file was renamed
		err = fmt.Errorf("the upload to %q: %w", s.to.Name, bucket.ErrNotFound)
	}
	return s.upload, err
}

// refresh finds out what the precondition of s would not see, and returns the object that is to be replaced.
func (c *commit) refresh(s bucket.Upload, to bucket.Stored, size int64) (bucket.Stored, error) {
	c.noteSniffedType(c.ctx, to)
	// A rename carries edits of the attributes to a new version, whose attributes' version does not show them.
	renamed := c.attrs.version != to.VersionID
	if c.NeverStored() || (!renamed || c.spooler.writesBack()) && s.GuardsAttrs(size) {
		return to, nil
	}
	live, err := c.bucket.Stat(c.ctx, to.Name)
	if errors.Is(err, bucket.ErrUnavailable) {
		return to, err
	}
	if err != nil || live.VersionID != to.VersionID {
		return to, nil
	}
	c.attrs.observe(live)
	if !to.Appendable || c.appendAt > 0 { // an appender sees another client's append, and knows its own
		return to, nil
	}
	return c.endAppends(to, live)
}

// endAppends finalizes an object that is to be replaced, at the size that this file began with. The precondition
// goes by the version alone, so it would let the commit destroy what another client appends meanwhile.
func (c *commit) endAppends(to bucket.Stored, live *bucket.Object) (_ bucket.Stored, err error) {
	if live.Size != to.Size {
		return to, fmt.Errorf("%q: %w", to.Name, bucket.ErrPrecondition)
	}
	if live.Appendable {
		live.Version, err = c.appenderFor(to).Flush(c.ctx, nil, to.Size, bucket.Finalize)
		c.tail.drop()
	}
	if err != nil {
		return to, err
	}
	c.attrs.observe(live)
	c.publish(live, false)
	return bucket.Stored{Name: to.Name, Version: live.Version}, nil
}

// finish publishes the object, and deals with what another client has done to its name meanwhile.
func (c *commit) finish(s bucket.Upload, to bucket.Stored, content bucket.Content) (o *bucket.Object, err error) {
	for range maxEdits {
		target := c.target(to)
		o, err = s.Commit(c.ctx, target, content)
		sent := s.SentAs(target)
		switch {
		case err == nil:
			c.presumed.CompareAndSwap(false, o.Presumed)
			return c.correctAttrs(c.ctx, o, sent.Attrs, target.Attrs), nil
		case errors.Is(err, bucket.ErrUnavailable), c.ctx.Err() != nil:
			c.unconfirmed = new(bucket.WriteOf(sent, content))
			return nil, err
		case !errors.Is(err, bucket.ErrPrecondition) && !errors.Is(err, bucket.ErrNotFound):
			return nil, err
		}
		live, statErr := c.bucket.Stat(c.ctx, to.Name)
		switch {
		case statErr != nil:
			return nil, err
		case live.VersionID == to.VersionID && sent.IfAttrs != 0 && live.AttrsID != sent.IfAttrs:
			c.attrs.observe(live)
		case live.VersionID != to.VersionID && !c.exclusive:
			same, _ := bucket.ProveHolds(c.ctx, c.bucket, live, content) // Without a proof, the conflict stands.
			if !same {
				return nil, err
			}
			return c.acceptIdentical(live), nil
		default:
			return nil, err
		}
	}
	return nil, err
}

// acceptIdentical takes another client's object with the same bytes for this commit's result.
func (c *commit) acceptIdentical(live *bucket.Object) *bucket.Object {
	c.attrs.observe(live)
	c.presumed.Store(true)
	want := live.Attrs
	want.Metadata = c.attrs.metadata()
	return c.correctAttrs(c.ctx, live, live.Attrs, want)
}

// MayHaveWritten reports whether live is the object of an earlier commit whose reply was lost.
func (w *Writer) MayHaveWritten(ctx context.Context, live *bucket.Object) bool {
	err := w.enter(ctx)
	if err != nil {
		return false
	}
	defer w.leave()
	earlier := w.unconfirmed
	if earlier == nil {
		return false
	}
	appended := w.tail.of.VersionID == live.VersionID && live.Size <= earlier.Result.Size
	return appended || earlier.Landed(live)
}
