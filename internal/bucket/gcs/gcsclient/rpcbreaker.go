package gcsclient

import "context"

// breakerKey carries a context whose end breaks a gRPC stream, unseen by the library that opened it.
type breakerKey struct{}

// withBreaker returns a context that never ends. Streams opened under it break when parent ends, or at the call of breakStreams.
func withBreaker(parent context.Context) (ctx context.Context, breakStreams context.CancelFunc) {
	breaker, breakStreams := context.WithCancel(parent)
	return context.WithValue(context.WithoutCancel(parent), breakerKey{}, breaker), breakStreams
}

// breakable returns the context for a stream that is opened under ctx.
func breakable(ctx context.Context) context.Context {
	breaker, carried := ctx.Value(breakerKey{}).(context.Context)
	if !carried {
		return ctx
	}
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(breaker, cancel)
	return ctx
}
