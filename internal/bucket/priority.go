package bucket

import "context"

type backgroundKey struct{}

// InBackground marks calls that nobody is waiting for, which a rate limit serves last. It asks
// awaited again and again, since a reader may catch up with a download at any time.
func InBackground(ctx context.Context, awaited func() bool) context.Context {
	return context.WithValue(ctx, backgroundKey{}, awaited)
}

// IsBackground reports whether nobody is waiting, just now, for the call that has ctx.
func IsBackground(ctx context.Context) bool {
	awaited, marked := ctx.Value(backgroundKey{}).(func() bool)
	return marked && !awaited()
}
