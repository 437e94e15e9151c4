package events

import (
	"context"
	"crypto/rand"
	"fmt"
	"regexp"
	"strings"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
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
	deletePatience = time.Second
)

// subscription is where one mount's messages wait.
type subscription struct {
	name   string
	topic  string // "" for one that the user made
	filter string
	exists bool
}

func newSubscription(opts *Options) *subscription {
	project, _, isTopic := strings.Cut(opts.Source, "/topics/")
	if !isTopic {
		return &subscription{name: opts.Source, exists: true}
	}
	return &subscription{name: project + "/subscriptions/cistern-" + strings.ToLower(rand.Text()), topic: opts.Source, filter: filter(opts.Bucket, opts.Prefix)}
}

// needsNoEscape matches names that can stand in a filter as they are.
var needsNoEscape = regexp.MustCompile(`^[\w./=-]+$`)

// filter only saves traffic, so it leaves out what it cannot say plainly.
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

func (s *subscription) ensure(ctx context.Context, client pubsubpb.SubscriberClient) error {
	if s.exists {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, createPatience)
	defer cancel()
	_, err := client.CreateSubscription(ctx, &pubsubpb.Subscription{
		Name: s.name, Topic: s.topic, Filter: s.filter, AckDeadlineSeconds: ackSeconds, Labels: map[string]string{"created-by": "cistern"},
		ExpirationPolicy: &pubsubpb.ExpirationPolicy{Ttl: durationpb.New(idleExpiry)}, MessageRetentionDuration: durationpb.New(retention),
	})
	if err != nil && status.Code(err) != codes.AlreadyExists { // the name is random, so an earlier attempt made it
		return fmt.Errorf("subscribing to %s: %w", s.topic, err)
	}
	s.exists = true
	return nil
}

// noteFailure has a subscription that has expired or been deleted made again.
func (s *subscription) noteFailure(err error) {
	if s.topic != "" && status.Code(err) == codes.NotFound {
		s.exists = false
	}
}

// remove leaves it to expire if Pub/Sub cannot be reached.
func (s *subscription) remove(ctx context.Context, client pubsubpb.SubscriberClient) {
	ctx, cancel := context.WithTimeout(ctx, deletePatience)
	defer cancel()
	_, _ = client.DeleteSubscription(ctx, &pubsubpb.DeleteSubscriptionRequest{Subscription: s.name})
}
