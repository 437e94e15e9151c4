package events

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// pubSub is one subscription's worth of the service. e2e tests against pstest, which needs a socket.
type pubSub struct {
	pubsubpb.SubscriberClient
	*testing.T
	listener *Listener
	messages chan map[string]string
	endings  chan error // of the stream

	mu            sync.Mutex
	exists        bool
	visibleAt     time.Time // until then, a new subscription is not found
	refusedTokens int
	frozen        bool
	failure       error // of every call
	streamError   error
	acked         int
	states        []bool
	events        []Event
}

// As in the service, a new subscription takes a moment to be found, and a deletion takes seconds.
const newFor, deletionTakes = 2 * time.Second, 3 * time.Second

func (p *pubSub) find() error {
	if !p.exists || time.Now().Before(p.visibleAt) {
		return status.Error(codes.NotFound, "no subscription")
	}
	return nil
}

func listen(t *testing.T, failure error, test func(p *pubSub)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		p := &pubSub{T: t, failure: failure, messages: make(chan map[string]string), endings: make(chan error)}
		p.listener = Listen(t.Context(), Options{
			Name: "projects/p/topics/t", Log: slog.New(slog.DiscardHandler),
			Dial:              func() (pubsubpb.SubscriberClient, func(), error) { return p, func() {}, nil },
			OnUnauthenticated: func() { p.locked(func() { p.refusedTokens++ }) },
			OnState:           func(live bool) { p.locked(func() { p.states = append(p.states, live) }) },
			OnEvent:           func(e Event) { p.locked(func() { p.events = append(p.events, e) }) },
		})
		defer p.listener.Close()
		test(p)
	})
}

func (p *pubSub) locked(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f()
}

func (p *pubSub) call(ctx context.Context, effect func() error) (err error) {
	var frozen bool
	p.locked(func() {
		frozen, err = p.frozen, p.failure
		if !frozen && err == nil {
			err = effect()
		}
	})
	if frozen {
		<-ctx.Done()
		return status.FromContextError(ctx.Err()).Err()
	}
	return err
}

func (p *pubSub) CreateSubscription(ctx context.Context, s *pubsubpb.Subscription, _ ...grpc.CallOption) (*pubsubpb.Subscription, error) {
	return s, p.call(ctx, func() error {
		p.exists, p.visibleAt = true, time.Now().Add(newFor)
		return nil
	})
}

func (p *pubSub) DeleteSubscription(ctx context.Context, _ *pubsubpb.DeleteSubscriptionRequest, _ ...grpc.CallOption) (*emptypb.Empty, error) {
	err := gax.Sleep(ctx, deletionTakes)
	if err != nil {
		return nil, err
	}
	return nil, p.call(ctx, func() error {
		err := p.find()
		p.exists = p.exists && err != nil
		return err
	})
}

func (p *pubSub) Pull(ctx context.Context, _ *pubsubpb.PullRequest, _ ...grpc.CallOption) (*pubsubpb.PullResponse, error) {
	return nil, p.call(ctx, p.find)
}

func (p *pubSub) StreamingPull(ctx context.Context, _ ...grpc.CallOption) (pubsubpb.Subscriber_StreamingPullClient, error) {
	return stream{server: p, ctx: ctx}, p.call(ctx, func() error { return p.streamError })
}

type stream struct {
	grpc.ClientStream
	server *pubSub
	ctx    context.Context
}

func (s stream) Send(r *pubsubpb.StreamingPullRequest) error {
	s.server.locked(func() { s.server.acked += len(r.GetAckIds()) })
	return nil
}

func (s stream) Recv() (*pubsubpb.StreamingPullResponse, error) {
	select {
	case attributes := <-s.server.messages:
		return &pubsubpb.StreamingPullResponse{ReceivedMessages: []*pubsubpb.ReceivedMessage{{Message: &pubsubpb.PubsubMessage{Attributes: attributes}}}}, nil
	case err := <-s.server.endings:
		return nil, err
	case <-s.ctx.Done():
		return nil, s.ctx.Err()
	}
}

func (p *pubSub) statesAfter(wait time.Duration, want ...bool) {
	p.Helper()
	time.Sleep(wait)
	synctest.Wait()
	var got []bool
	p.locked(func() { got, p.states = p.states, nil })
	if !slices.Equal(got, want) {
		p.Fatalf("the states were %v, want %v; the error is %v", got, want, p.listener.Stats().Err)
	}
}

var unavailable = status.Error(codes.Unavailable, "unavailable")

func TestMessagesBecomeEventsAndAreAllAcknowledged(t *testing.T) {
	listen(t, nil, func(p *pubSub) {
		about := func(event, key, generation string) map[string]string {
			return map[string]string{"bucketId": "b", "objectId": "o", "eventType": event, key: generation}
		}
		for _, m := range []map[string]string{
			about("OBJECT_FINALIZE", "objectGeneration", "7"), about("OBJECT_FINALIZE", "objectGeneration", "seven"),
			about("OBJECT_METADATA_UPDATE", "objectGeneration", "7"), about("OBJECT_DELETE", "objectGeneration", "7"),
			about("OBJECT_ARCHIVE", "overwrittenByGeneration", "8"), about("SOMETHING_NEW", "objectGeneration", "7"),
			nil, {"bucketId": "b", "objectId": strings.Repeat("x", 1025)}, {"bucketId": "b", "objectId": "a\x00"},
		} {
			p.messages <- m
		}
		synctest.Wait()
		want := []Event{{"b", "o", 7, false}, {"b", "o", 0, false}, {"b", "o", 0, false}, {"b", "o", 0, true}, {"b", "o", 8, false}, {"b", "o", 0, true}}
		if !slices.Equal(p.events, want) || p.acked != 9 || p.listener.Stats().Malformed != 3 {
			t.Errorf("got %v, with %d acknowledged and %+v", p.events, p.acked, p.listener.Stats())
		}
	})
}

func TestLossAndReturn(t *testing.T) {
	for name, c := range map[string]struct {
		set        func(p *pubSub, broken bool)
		endsStream bool
		within     time.Duration
	}{
		"unreachable": {func(p *pubSub, broken bool) { p.failure = map[bool]error{true: unavailable}[broken] }, true, 0},
		"no streams":  {func(p *pubSub, broken bool) { p.streamError = map[bool]error{true: unavailable}[broken] }, true, 0},
		"frozen":      {func(p *pubSub, broken bool) { p.frozen = broken }, false, pollInterval + pollTimeout},
		"rights taken": {func(p *pubSub, broken bool) {
			p.failure = map[bool]error{true: status.Error(codes.PermissionDenied, "")}[broken]
		}, false, pollInterval},
	} {
		t.Run(name, func(t *testing.T) {
			listen(t, nil, func(p *pubSub) {
				p.statesAfter(time.Minute, true)
				p.endings <- unavailable
				p.statesAfter(time.Minute) // Pub/Sub ends streams now and then

				p.locked(func() { c.set(p, true) })
				if c.endsStream {
					p.endings <- unavailable
				}
				p.statesAfter(c.within, false)
				p.statesAfter(time.Hour)
				p.locked(func() { c.set(p, false) })
				p.statesAfter(pollTimeout+maxPause+steadyAfter, true)
			})
		})
	}
}

func TestSubscriptionThatIsGoneCountsAsALossAndIsMadeAgain(t *testing.T) {
	listen(t, nil, func(p *pubSub) {
		p.statesAfter(time.Minute, true)
		p.locked(func() { p.exists = false })
		p.statesAfter(time.Minute, false, true)
	})
}

func TestOnlyALastingFailureStopsAMount(t *testing.T) {
	for failure, stops := range map[error]bool{nil: false, unavailable: false, status.Error(codes.NotFound, ""): true, status.Error(codes.PermissionDenied, ""): true} {
		listen(t, failure, func(p *pubSub) {
			err := p.listener.AwaitStart(p.Context())
			if (err != nil) != stops {
				t.Errorf("%v at the start gave %v", failure, err)
			}
		})
	}
}

func TestSubscriptionIsDeletedAtTheEnd(t *testing.T) {
	for _, life := range []time.Duration{time.Millisecond, time.Hour} {
		listen(t, nil, func(p *pubSub) {
			time.Sleep(life)
			p.listener.Close()
			if p.exists {
				t.Errorf("it stays after a mount of %v", life)
			}
		})
	}
}

func TestRefusedTokenIsReported(t *testing.T) {
	listen(t, nil, func(p *pubSub) {
		p.statesAfter(time.Minute, true)
		p.endings <- status.Error(codes.Unauthenticated, "expired")
		p.statesAfter(time.Minute)
		if p.refusedTokens != 1 {
			t.Errorf("%d refusals were reported", p.refusedTokens)
		}
	})
}

func TestFilterKeepsNamesAsText(t *testing.T) {
	for prefix, want := range map[string]string{
		"":                       `attributes.bucketId = "b"`,
		"a/b/":                   `attributes.bucketId = "b" AND hasPrefix(attributes.objectId, "a/b/")`,
		`a") OR (/`:              `attributes.bucketId = "b"`,
		strings.Repeat("a", 300): `attributes.bucketId = "b"`,
	} {
		if got := filter("b", prefix); got != want {
			t.Errorf("the prefix %q gave %s", prefix, got)
		}
	}
}
