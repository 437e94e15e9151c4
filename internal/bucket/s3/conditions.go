package s3

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

// ErrIgnoresConditions is the refusal of every change on a server where one could overwrite another client's.
var ErrIgnoresConditions = errors.New("the server does not honour conditions on writes")

// conditions is what the client has found out about the server. Many ignore a header that they do not know.
type conditions struct {
	checking *semaphore.Weighted
	verdict  atomic.Pointer[error]
}

// CheckConditions finds out now whether the server honours conditions, in the mount's directory for temporary objects.
// Otherwise the first change does, beside its own object.
func (c *Client) CheckConditions(ctx context.Context, name, root string, runner *request.Runner) error {
	return c.newStore(name, root, runner).checkConditions(ctx, root+bucket.TempDir)
}

func (s *store) checkConditions(ctx context.Context, beside string) error {
	if s.endpoint == "" || s.opts.Unconditional { // Amazon's documentation promises them
		return nil
	}
	c := &s.conditions
	if c.verdict.Load() == nil {
		err := c.checking.Acquire(ctx, 1)
		if err != nil {
			return err
		}
		defer c.checking.Release(1)
	}
	if verdict := c.verdict.Load(); verdict != nil {
		return *verdict
	}
	err := s.tryConditions(ctx, bucket.NewTempName(beside))
	if err == nil || errors.Is(err, ErrIgnoresConditions) {
		c.verdict.Store(&err)
	}
	return err
}

// tryConditions makes a temporary object, and then each kind of write to it under a condition that is false.
func (s *store) tryConditions(ctx context.Context, name string) error {
	const text = "?"
	data, content := strings.NewReader(text), bucket.Content{Size: 1, CRC32C: checksum.Of([]byte(text))}
	newDestination := func(replaced *object) destination {
		d := s.destinationOf(format.Stamped(name, nil, time.Now()))
		d.replacing(replaced)
		return d
	}
	live, err := s.put(ctx, newDestination(nil), data, content)
	if errors.Is(err, errNotImplemented) {
		return ignored("If-None-Match")
	}
	if err != nil {
		return err
	}
	defer cleanUp(ctx, func(ctx context.Context) { s.removeTrial(ctx, name) })
	other := new(*live)
	other.etag = `"` + strings.Repeat("0", 32) + `"`
	trials := map[string]func() (*object, error){
		"If-None-Match":                    func() (*object, error) { return s.put(ctx, newDestination(nil), data, content) },
		"If-Match":                         func() (*object, error) { return s.put(ctx, newDestination(other), data, content) },
		"If-None-Match on a large write":   func() (*object, error) { return s.writeInParts(ctx, newDestination(nil), data, content) },
		"If-Match on a large write":        func() (*object, error) { return s.writeInParts(ctx, newDestination(other), data, content) },
		"the condition on a copy's source": func() (*object, error) { return s.copyInPlace(ctx, other, newDestination(live)) },
	}
	var group errgroup.Group
	for condition, trial := range trials {
		group.Go(func() error {
			_, err := trial()
			if err == nil || errors.Is(err, errNotImplemented) {
				return ignored(condition)
			}
			return bucket.Unless(err, bucket.ErrPrecondition, bucket.ErrPermission) // a write that is not allowed harms nothing
		})
	}
	return group.Wait()
}

func ignored(condition string) error {
	return fmt.Errorf("%w: %w: it ignores %s", bucket.ErrPermission, ErrIgnoresConditions, condition)
}

// removeTrial leaves a failure to a later listing, which removes old temporary objects.
func (s *store) removeTrial(ctx context.Context, name string) {
	live, err := s.lookUp(ctx, name)
	if err == nil {
		_ = s.remove(ctx, live, true)
	}
}
