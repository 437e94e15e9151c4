package gcsclient

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"cloud.google.com/go/auth"
	"golang.org/x/sync/singleflight"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// tokenTimeout bounds a fetch, which outlives the request that started it.
	tokenTimeout = 15 * time.Second
	// expiryMargin allows for a slow request and a skewed clock.
	expiryMargin = time.Minute
	// maxRefusals is how many fresh tokens in a row may get a 401 before the fault is
	// taken to lie with the credentials.
	maxRefusals = 3
)

type token struct {
	value     *auth.Token
	header    string
	fetchedAt time.Time
	renewAt   time.Time // zero if it does not expire
	refusals  int32     // of the tokens just before this one
}

// tokenCache keeps a token until it expires or is refused. The auth library's own cache cannot
// be told of a refusal, and makes callers wait for it whatever their contexts say.
type tokenCache struct {
	provider tokenProvider
	reuse    bool
	current  atomic.Pointer[token]
	refusals atomic.Int32
	outcome  atomic.Pointer[error] // of the last fetch; nil until one has ended
	fetching singleflight.Group
}

func newTokenCache(o Options, scope string) (*tokenCache, error) {
	if o.KeyFile == "" && o.TokenURL != "" {
		provider, err := urlProvider(o.TokenURL)
		return &tokenCache{provider: provider, reuse: o.ReuseToken}, err
	}
	provider, err := credentialProvider(o.KeyFile, scope)
	return &tokenCache{provider: provider, reuse: true}, err
}

func (c *tokenCache) cached() *token {
	if t := c.current.Load(); t != nil && (t.renewAt.IsZero() || time.Now().Before(t.renewAt)) {
		return t
	}
	return nil
}

func (c *tokenCache) get(ctx context.Context) (*token, error) {
	if t := c.cached(); t != nil {
		return t, nil
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case result := <-c.fetching.DoChan("", func() (any, error) { return c.fetch() }):
		t, _ := result.Val.(*token)
		return t, result.Err
	}
}

func (c *tokenCache) fetch() (*token, error) {
	if t := c.cached(); t != nil {
		return t, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), tokenTimeout)
	defer cancel()
	fresh, err := c.provider.fetch(ctx)
	if err != nil {
		err = c.provider.explain(err)
	}
	c.outcome.Store(&err)
	if err != nil {
		return nil, err
	}
	t := &token{value: fresh, header: authorization(fresh), fetchedAt: time.Now(), refusals: c.refusals.Load()}
	if !fresh.Expiry.IsZero() {
		// The wall clock, unlike the monotonic one, runs on while a machine is suspended.
		t.renewAt = fresh.Expiry.Round(0).Add(-min(expiryMargin, time.Until(fresh.Expiry)/2))
	}
	if c.reuse {
		c.current.Store(t)
	}
	return t, nil
}

// fault says why the provider has given no token, or is nil if its last answer was one.
func (c *tokenCache) fault() error {
	outcome := c.outcome.Load()
	if outcome == nil {
		return c.provider.explain(context.DeadlineExceeded)
	}
	return *outcome
}

func authorization(t *auth.Token) string {
	kind := cmp.Or(t.Type, "Bearer")
	if kind == "bearer" {
		kind = "Bearer"
	}
	return kind + " " + t.Value
}

// refused drops t after a 401, and says whether another token is worth trying.
// Requests that were under way together count as one refusal.
func (c *tokenCache) refused(t *token) error {
	c.refusals.CompareAndSwap(t.refusals, min(t.refusals+1, maxRefusals))
	c.current.CompareAndSwap(t, nil)
	if t.refusals+1 >= maxRefusals {
		return bucket.Errorf(bucket.ErrPermission, "Cloud Storage refuses the tokens from %s; %s", c.provider.name, c.provider.advice)
	}
	return bucket.Errorf(bucket.ErrNotApplied, "Cloud Storage refused the access token (HTTP 401)")
}

func (c *tokenCache) accepted() {
	if c.refusals.Load() != 0 {
		c.refusals.Store(0)
		if t := c.current.Load(); t != nil {
			c.current.CompareAndSwap(t, &token{value: t.value, header: t.header, fetchedAt: t.fetchedAt, renewAt: t.renewAt})
		}
	}
}
