package buckettest

import (
	"context"
	"fmt"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Method is the name of a method of gcs.API, gcs.Resumable or bucket.Appender.
type Method string

// The methods.
const (
	Layout       Method = "Layout"
	Retains      Method = "Retains"
	Stat         Method = "Stat"
	List         Method = "List"
	Read         Method = "Read"
	Put          Method = "Put"
	StartUpload  Method = "StartUpload"
	Send         Method = "Send"
	Finish       Method = "Finish"
	Abort        Method = "Abort"
	Flush        Method = "Flush"
	Compose      Method = "Compose"
	Patch        Method = "Patch"
	Move         Method = "Move"
	Delete       Method = "Delete"
	StatFolder   Method = "StatFolder"
	CreateFolder Method = "CreateFolder"
	DeleteFolder Method = "DeleteFolder"
	RenameFolder Method = "RenameFolder"

	StartMultipart    Method = "StartMultipart"
	SendPart          Method = "SendPart"
	CompleteMultipart Method = "CompleteMultipart"
	AbortMultipart    Method = "AbortMultipart"
)

// Request describes one call.
type Request struct {
	Method Method
	// Name is the prefix for Layout and List, and the source for Move and RenameFolder.
	Name string
	// Offset and Length are the bytes that Read, Put, Send, Finish or Flush moves.
	Offset, Length int64
}

// Fate is what happens to one request. The zero value serves it at once.
// Every delay and hold ends with the request's context.
type Fate struct {
	// Before delays the request's effect, and After its reply.
	Before, After time.Duration
	// HoldBefore and HoldAfter do the same until the channel is closed or yields a value.
	HoldBefore, HoldAfter <-chan struct{}
	// Err fails the request, which has no effect.
	Err error
	// LoseReply lets the request take effect, and then fails it with bucket.ErrUnavailable.
	LoseReply bool
	// FlipByte damages the byte in the middle of a download or an upload.
	FlipByte bool
}

// SetRule has rule decide the fate of each later request; nil removes it.
// Rules are called one at a time, and may use the bucket as another client.
func (b *Bucket) SetRule(rule func(Request) Fate) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.rule = rule
}

// Take returns the requests that have arrived since the last Take, in order.
func (b *Bucket) Take() []Request {
	b.mu.Lock()
	defer b.mu.Unlock()
	requests := b.requests
	b.requests = nil
	return requests
}

// Count returns how many of requests have the method m.
func Count(requests []Request, m Method) int {
	count := 0
	for _, r := range requests {
		if r.Method == m {
			count++
		}
	}
	return count
}

// admit records r and returns its fate.
func (b *Bucket) admit(ctx context.Context, r Request) (Fate, error) {
	if ctx.Err() != nil {
		return Fate{}, ctx.Err()
	}
	b.mu.Lock()
	b.requests = append(b.requests, r)
	rule := b.rule
	b.mu.Unlock()
	if rule == nil {
		return Fate{}, nil
	}
	select {
	case b.ruleTurn <- struct{}{}:
		defer func() { <-b.ruleTurn }()
		return rule(r), nil
	case <-ctx.Done():
		return Fate{}, ctx.Err()
	}
}

// serve runs effect, without b.mu, as the fate of r allows.
func serve[T any](ctx context.Context, b *Bucket, r Request, effect func(Fate) (T, error)) (T, error) {
	var none T
	fate, err := b.admit(ctx, r)
	if err != nil {
		return none, err
	}
	if err := wait(ctx, fate.Before, fate.HoldBefore); err != nil {
		return none, err
	}
	result, failure := none, fate.Err
	if failure == nil {
		result, failure = effect(fate)
	}
	if err := wait(ctx, fate.After, fate.HoldAfter); err != nil {
		return none, err
	}
	if fate.LoseReply {
		failure = bucket.ErrUnavailable
	}
	if failure != nil {
		return none, fmt.Errorf("%s %q: %w", r.Method, r.Name, failure)
	}
	return result, nil
}

// fetch is serve for an effect that moves no bytes, and runs under b.mu.
func fetch[T any](ctx context.Context, b *Bucket, r Request, effect func() (T, error)) (T, error) {
	return serve(ctx, b, r, func(Fate) (T, error) {
		b.mu.Lock()
		defer b.mu.Unlock()
		return effect()
	})
}

// run is fetch for a request that has no result.
func (b *Bucket) run(ctx context.Context, r Request, effect func() error) error {
	_, err := fetch(ctx, b, r, func() (struct{}, error) { return struct{}{}, effect() })
	return err
}

func wait(ctx context.Context, delay time.Duration, hold <-chan struct{}) error {
	if delay > 0 {
		select {
		case <-time.After(delay):
		case <-ctx.Done():
		}
	}
	if hold != nil {
		select {
		case <-hold:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// damage changes data in place if the fate says so.
func (f Fate) damage(data []byte) {
	if f.FlipByte && len(data) > 0 {
		data[len(data)/2] ^= 0xff
	}
}
