package request

import (
	"context"
	"errors"
	"time"
)

// watchdog ends the context of an attempt that makes no progress, and reports to the policy's Health.
type watchdog struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	grace  time.Duration // allowed after each sign of progress
	health *Health
}

func (c *Call) watch(ctx context.Context) *watchdog {
	w := &watchdog{grace: min(c.stall, c.deadline), health: c.runner.Health}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.timer = time.AfterFunc(c.timeout(), func() { w.cancel(errStalled) })
	return w
}

// feed gives the attempt more time.
func (w *watchdog) feed() { w.timer.Reset(w.grace) }

// moved records that the attempt has sent or received bytes.
func (w *watchdog) moved() {
	w.feed()
	w.health.alive()
}

// end finishes the attempt and returns its error, which is errStalled if the watchdog caused it.
func (w *watchdog) end(err error) error {
	w.timer.Stop()
	w.cancel(nil)
	if errors.Is(err, context.Canceled) && errors.Is(context.Cause(w.ctx), errStalled) {
		err = errStalled
	}
	w.health.observe(err)
	return err
}
