package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/googleapis/gax-go/v2"
)

const (
	// successorTimeout outlasts the start of a server that inherits millions of files.
	successorTimeout = 2 * time.Minute
	successorPoll    = 20 * time.Millisecond
)

// HandOver is Upgrade, and returns once the new server answers.
func (c *Client) HandOver(ctx context.Context, program string) (before, after Status, err error) {
	err = c.Status(ctx, StatusRequest{Brief: true}, func(s Status) { before = s })
	if err != nil {
		return before, after, err
	}
	err = c.Upgrade(ctx, UpgradeRequest{Program: program})
	if err != nil && !errors.Is(err, ErrEnded) { // the old server may leave before its reply does
		return before, after, err
	}
	for since := time.Now(); after.PID == 0 || after.PID == before.PID; {
		if time.Since(since) > successorTimeout {
			return before, after, errors.New("no new server answers; see the mount's log")
		}
		err = gax.Sleep(ctx, successorPoll)
		if err != nil {
			return before, after, err
		}
		_ = c.Status(ctx, StatusRequest{Brief: true}, func(s Status) { after = s })
	}
	switch {
	case after.Supervisor == nil || before.Supervisor == nil:
		err = errors.New("the mount has lost its supervisor; see its log")
	case after.Supervisor.Restarts > before.Supervisor.Restarts:
		err = fmt.Errorf("the mount is served by version %s, since %s", after.Version, cmp.Or(after.Supervisor.UpgradeError, "a server died during the upgrade"))
	}
	return before, after, err
}
