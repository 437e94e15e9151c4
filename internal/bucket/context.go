package bucket

import "context"

type backgroundKey struct{}

// InBackground marks calls that nobody is waiting for, which a rate limit serves last. The limit calls
// awaited repeatedly, since a reader may catch up with a download at any time.
func InBackground(ctx context.Context, awaited func() bool) context.Context {
	return context.WithValue(ctx, backgroundKey{}, awaited)
}

// IsBackground reports whether nobody is waiting, just now, for the call that has ctx.
func IsBackground(ctx context.Context) bool {
	awaited, marked := ctx.Value(backgroundKey{}).(func() bool)
	return marked && !awaited()
}

type throttledKey struct{}

// OnThrottled has ReportThrottled call slowDown, for the call that gets the context.
func OnThrottled(ctx context.Context, slowDown func()) context.Context {
	return context.WithValue(ctx, throttledKey{}, slowDown)
}

// ReportThrottled says that the service has turned an attempt away, which will be repeated.
func ReportThrottled(ctx context.Context) {
	if slowDown, ok := ctx.Value(throttledKey{}).(func()); ok {
		slowDown()
	}
}

type progressKey struct{}

// WithProgress has ReportProgress call moved, for the call that gets the context.
func WithProgress(ctx context.Context, moved func()) context.Context {
	return context.WithValue(ctx, progressKey{}, moved)
}

// ReportProgress says that a call has moved bytes which its caller does not see, and so has not stalled.
func ReportProgress(ctx context.Context) {
	if moved, ok := ctx.Value(progressKey{}).(func()); ok {
		moved()
	}
}
