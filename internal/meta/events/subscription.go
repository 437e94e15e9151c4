package events

import (
	"context"
	"crypto/rand"
	"fmt"
	"regexp"
	"strings"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

const (
	// These are the least that Pub/Sub allows.
	idleExpiry = 24 * time.Hour
	retention  = 10 * time.Minute

	ackSeconds     = 10
	maxFilterBytes = 256
	// deleteTimeout covers a new connection and a call that takes seconds, and is within what cistern unmount waits.
	deleteTimeout = 10 * time.Second
	// visibleWithin is how long after its creation a subscription may still be unknown to some of Pub/Sub's servers.
	visibleWithin = 30 * time.Second
)

type subscriptionState int

const (
	absent    subscriptionState = iota
	uncertain                   // a request to create it may have had its effect
	made
)

// subscription is where one mount's messages wait.
type subscription struct {
	name   string
	topic  string // "" for one that the user made
	filter string
	state  subscriptionState
	madeAt time.Time
}

func newSubscription(opts *Options) *subscription {
	project, _, isTopic := strings.Cut(opts.Name, "/topics/")
	if !isTopic {
		return &subscription{name: opts.Name, state: made}
	}
	return &subscription{name: project + "/subscriptions/cistern-" + strings.ToLower(rand.Text()), topic: opts.Name, filter: filter(opts.Bucket, opts.Prefix)}
}

// needsNoEscape matches names that can stand in a filter as they are.
var needsNoEscape = regexp.MustCompile(`^[\w./=-]+$`)

// filter only reduces traffic, so it leaves out a name that would need escaping or is too long.
func filter(bucket, prefix string) string {
	byBucket := `attributes.bucketId = "` + bucket + `"`
	byPrefix := byBucket + ` AND hasPrefix(attributes.objectId, "` + prefix + `")`
	switch {
	case !needsNoEscape.MatchString(bucket) || len(byBucket) > maxFilterBytes:
		return ""
	case !needsNoEscape.MatchString(prefix) || len(byPrefix) > maxFilterBytes:
		return byBucket
	}
	return byPrefix
}

func (s *subscription) create(ctx context.Context, client pubsubpb.SubscriberClient) error {
	ctx, cancel := context.WithTimeout(ctx, createTimeout)
	defer cancel()
	_, err := client.CreateSubscription(ctx, &pubsubpb.Subscription{
		Name: s.name, Topic: s.topic, Filter: s.filter, AckDeadlineSeconds: ackSeconds, Labels: map[string]string{"created-by": "cistern"},
		ExpirationPolicy: &pubsubpb.ExpirationPolicy{Ttl: durationpb.New(idleExpiry)}, MessageRetentionDuration: durationpb.New(retention),
	})
	if err == nil || status.Code(err) == codes.AlreadyExists { // the name is random, so an earlier attempt made it
		s.state, s.madeAt = made, time.Now()
		return nil
	}
	if refusal(err) == nil {
		s.state = uncertain
	}
	return fmt.Errorf("subscribing to %s: %w", s.topic, err)
}

// onceVisible repeats a call that does not find a subscription which has only just been made.
func (s *subscription) onceVisible(ctx context.Context, call func() error) error {
	for pause := (gax.Backoff{Initial: 100 * time.Millisecond, Max: time.Second}); ; {
		err := call()
		if status.Code(err) != codes.NotFound || time.Since(s.madeAt) > visibleWithin {
			return err
		}
		stopped := gax.Sleep(ctx, pause.Pause())
		if stopped != nil {
			return err
		}
	}
}

// noteFailure has a subscription that may have expired or been deleted made again.
func (s *subscription) noteFailure(err error) {
	if s.topic != "" && s.state == made && status.Code(err) == codes.NotFound {
		s.state = uncertain
	}
}

// remove leaves it to expire if Pub/Sub cannot be reached.
func (s *subscription) remove(ctx context.Context, client pubsubpb.SubscriberClient) {
	ctx, cancel := context.WithTimeout(ctx, deleteTimeout)
	defer cancel()
	_ = s.onceVisible(ctx, func() error {
		_, err := client.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: s.name})
		return err
	})
}
