// Package events receives a bucket's notifications from Pub/Sub, and says when it cannot.
//
// It uses Pub/Sub's generated client, since Google's library hides a lost stream behind its retries.
//
// Locks: Listener.mu, which is held across no call.
package events

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/googleapis/gax-go/v2"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	// A stream with no messages looks like a dead one, so the subscription is also polled.
	pollInterval  = 10 * time.Second
	pollTimeout   = 5 * time.Second
	createTimeout = 30 * time.Second
	// steadyAfter is how long a stream must last to count as working. Pub/Sub ends those too, now and then.
	steadyAfter = time.Second
	maxPause    = 5 * time.Second
	// maxGap is the longest time between polls in which no message can have expired.
	maxGap = retention / 2
	// startTimeout is how long a mount waits to be subscribed before it goes on without.
	startTimeout   = 10 * time.Second
	maxOutstanding = 10_000
)

var (
	errNotYet = errors.New("not subscribed yet")
	errGap    = errors.New("this process was stopped for so long that messages may have expired")
)

// Options configures a Listener.
type Options struct {
	Name           string // the full name of a topic or a subscription
	Bucket, Prefix string // all that is of interest; "" is everything
	Dial           Dialer
	// OnUnauthenticated, if set, is told when Pub/Sub does not accept the token.
	OnUnauthenticated func()
	// OnEvent may be called by two goroutines at once.
	OnEvent func(Event)
	// OnState is told when messages begin and cease to arrive. At either, some may have been missed.
	OnState func(live bool)
	Log     *slog.Logger
}

// Listener keeps one subscription, and a stream from it.
type Listener struct {
	opts         Options
	subscription *subscription // only run uses it, apart from its name
	stop         context.CancelFunc
	done         chan struct{}
	firstOutcome chan error

	messages, malformed atomic.Int64

	mu       sync.Mutex
	err      error // nil while it is live
	polledAt time.Time
}

// Listen starts a Listener, which the caller closes.
func Listen(ctx context.Context, opts Options) *Listener {
	l := &Listener{opts: opts, subscription: newSubscription(&opts), done: make(chan struct{}), firstOutcome: make(chan error, 1), err: errNotYet}
	ctx, l.stop = context.WithCancel(context.WithoutCancel(ctx))
	go l.run(ctx)
	return l
}

// AwaitStart waits for the first attempt. It fails only if a later one is unlikely to do better.
func (l *Listener) AwaitStart(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(startTimeout):
		return nil
	case err := <-l.firstOutcome:
		return refusal(err)
	}
}

func refusal(err error) error {
	switch status.Code(err) {
	case codes.NotFound, codes.InvalidArgument:
		return fmt.Errorf("%w; check --notifications", err)
	case codes.PermissionDenied:
		return fmt.Errorf("%w; give these credentials the rights that docs/fleet.md lists for --notifications", err)
	default:
		return nil
	}
}

// Close deletes the subscription, if the Listener made it.
func (l *Listener) Close() {
	l.stop()
	<-l.done
}

// Stats is the state of a Listener.
type Stats struct {
	Subscription        string
	Err                 error // nil while messages arrive
	Messages, Malformed int64
}

// Stats returns the counts since Listen.
func (l *Listener) Stats() Stats {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Stats{Subscription: l.subscription.name, Err: l.err, Messages: l.messages.Load(), Malformed: l.malformed.Load()}
}

func (l *Listener) run(ctx context.Context) {
	defer close(l.done)
	defer l.unsubscribe(context.WithoutCancel(ctx))
	var pause gax.Backoff
	for failures := 0; ; {
		steady, err := l.attempt(ctx)
		if ctx.Err() != nil {
			return
		}
		l.subscription.noteFailure(err)
		if status.Code(err) == codes.Unauthenticated && l.opts.OnUnauthenticated != nil {
			l.opts.OnUnauthenticated()
		}
		if steady || failures == 0 {
			pause, failures = gax.Backoff{Initial: steadyAfter / 4, Max: maxPause}, 0
		}
		failures++
		mayBeRoutine := steady && status.Code(err) != codes.NotFound && status.Code(err) != codes.DeadlineExceeded && !errors.Is(err, errGap)
		if !mayBeRoutine {
			l.setErr(err)
			_ = gax.Sleep(ctx, pause.Pause())
		}
	}
}

func (l *Listener) unsubscribe(ctx context.Context) {
	if l.subscription.topic == "" || l.subscription.state == absent {
		return
	}
	client, closeConn, err := l.opts.Dial()
	if err == nil {
		l.subscription.remove(ctx, client)
		closeConn()
	}
}

// setErr is called by one goroutine at a time.
func (l *Listener) setErr(err error) {
	before := l.Stats().Err
	if (before == nil) != (err == nil) {
		l.opts.OnState(err == nil)
	}
	l.mu.Lock()
	l.err = err
	l.mu.Unlock()
	first := errors.Is(before, errNotYet)
	switch {
	case err != nil && (before == nil || first):
		l.opts.Log.Warn("notifications are not arriving, so metadata has the fallback TTL", "error", err)
	case err == nil && before != nil:
		l.opts.Log.Info("notifications are arriving", "subscription", l.subscription.name)
	}
	if first {
		l.firstOutcome <- err
	}
}

// attempt receives on one connection until that fails, and reports whether it worked for a while.
func (l *Listener) attempt(ctx context.Context) (steady bool, err error) {
	client, closeConn, err := l.opts.Dial()
	if err != nil {
		return false, err
	}
	defer closeConn()
	ctx = metadata.AppendToOutgoingContext(ctx, "x-goog-request-params", "subscription="+l.subscription.name)
	err = l.subscribe(ctx, client)
	if err != nil {
		return false, err
	}
	if errors.Is(l.Stats().Err, errNotYet) { // a new mount does not wait to see whether the stream lasts
		l.setErr(nil)
	}
	start := time.Now()
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.Go(func() error { return l.stream(ctx, client) })
	tasks.Go(func() error { return l.keepPolling(ctx, client) })
	err = tasks.Wait()
	return time.Since(start) >= steadyAfter, err
}

// subscribe returns once the subscription can be read.
func (l *Listener) subscribe(ctx context.Context, client pubsubpb.SubscriberClient) error {
	poll := func() error { return l.poll(ctx, client) }
	if l.subscription.state == made {
		return poll()
	}
	err := l.subscription.create(ctx, client)
	if err != nil {
		return err
	}
	return l.subscription.onceVisible(ctx, poll)
}

func (l *Listener) keepPolling(ctx context.Context, client pubsubpb.SubscriberClient) error {
	err := gax.Sleep(ctx, steadyAfter)
	for err == nil {
		l.setErr(nil)
		err = gax.Sleep(ctx, pollInterval)
		if err == nil {
			err = l.poll(ctx, client)
		}
	}
	return err
}

// poll shows that the subscription can be read. Unlike other calls that would, it needs no more rights than the stream.
func (l *Listener) poll(ctx context.Context, client pubsubpb.SubscriberClient) error {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	// A poll that waited for a message could not be told from a dead connection.
	reply, err := client.Pull(ctx, &pubsubpb.PullRequest{Subscription: l.subscription.name, MaxMessages: 1, ReturnImmediately: true})
	if err != nil {
		return fmt.Errorf("reading %s: %w", l.subscription.name, err)
	}
	ids := l.deliver(reply.GetReceivedMessages())
	if len(ids) > 0 { // if this fails, the message comes again
		_, _ = client.Acknowledge(ctx, &pubsubpb.AcknowledgeRequest{Subscription: l.subscription.name, AckIds: ids})
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	last := l.polledAt
	l.polledAt = time.Now().Round(0) // the wall clock runs on while a machine is suspended
	if l.err == nil && l.polledAt.Sub(last) > maxGap {
		return errGap
	}
	return nil
}

func (l *Listener) stream(ctx context.Context, client pubsubpb.SubscriberClient) error {
	stream, err := client.StreamingPull(ctx)
	if err != nil {
		return err
	}
	// A Send that fails is explained by the next Recv.
	_ = stream.Send(&pubsubpb.StreamingPullRequest{Subscription: l.subscription.name, StreamAckDeadlineSeconds: ackSeconds, MaxOutstandingMessages: maxOutstanding})
	for {
		reply, err := stream.Recv()
		if err != nil {
			return fmt.Errorf("the stream from %s ended: %w", l.subscription.name, err)
		}
		_ = stream.Send(&pubsubpb.StreamingPullRequest{AckIds: l.deliver(reply.GetReceivedMessages())})
	}
}

// deliver acknowledges malformed messages too, or they would come for ever.
func (l *Listener) deliver(messages []*pubsubpb.ReceivedMessage) (ackIDs []string) {
	for _, m := range messages {
		event, ok := parse(m.GetMessage().GetAttributes())
		if ok {
			l.opts.OnEvent(event)
		} else {
			l.malformed.Add(1)
		}
		l.messages.Add(1)
		ackIDs = append(ackIDs, m.GetAckId())
	}
	return ackIDs
}
