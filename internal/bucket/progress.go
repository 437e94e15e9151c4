package bucket

import "context"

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
