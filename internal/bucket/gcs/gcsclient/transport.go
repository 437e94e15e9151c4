package gcsclient

import (
	"context"
	"maps"
	"net"
	"net/http"

	raw "google.golang.org/api/storage/v1"

	"github.com/cistern-fs/cistern/internal/bucket/request"
)

// transport sends HTTP requests, with the headers that each must carry.
type transport struct {
	client         *http.Client
	dialer         *net.Dialer
	tokens         *tokenCache // nil for anonymous access
	userAgent      string
	billingProject string
}

func newTransport(o Options) (*transport, error) {
	connections := request.Connections{LocalAddress: o.LocalAddress, HTTP2: o.HTTP2, MaxConns: o.MaxConns, MaxIdleConns: o.MaxIdleConns}
	dialer, err := connections.Dialer()
	if err != nil {
		return nil, err
	}
	base := new(http.Transport)
	connections.Configure(base, dialer)
	client := &http.Client{Transport: base, Timeout: o.Timeout, CheckRedirect: noRedirect}
	t := &transport{client: client, dialer: dialer, userAgent: o.UserAgent, billingProject: o.BillingProject}
	if o.Anonymous {
		return t, nil
	}
	t.tokens, err = newTokenCache(o, raw.DevstorageFullControlScope) // Changing metadata requires this scope.
	return t, err
}

// Authorize gives a request that others pass on to the service the headers that the client's own have.
func (c *Client) Authorize(ctx context.Context, h http.Header) error {
	_, err := c.transport.authorize(ctx, h)
	return err
}

// authorize returns the token that it has used, which is nil for anonymous access.
func (t *transport) authorize(ctx context.Context, h http.Header) (*token, error) {
	if t.userAgent != "" {
		h.Set("User-Agent", t.userAgent)
	}
	if t.billingProject != "" {
		h.Set("X-Goog-User-Project", t.billingProject)
	}
	if t.tokens == nil {
		return nil, nil
	}
	token, err := t.tokens.get(ctx)
	if err != nil {
		return nil, err
	}
	h.Set("Authorization", token.header)
	return token, nil
}

// noRedirect keeps the token from following a redirect to another host.
func noRedirect(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }

// send returns the reply whatever its status, except that the refusal of a token is an error.
func (t *transport) send(ctx context.Context, r httpRequest) (*http.Response, error) {
	if r.length == 0 {
		r.body = http.NoBody
	}
	req, err := http.NewRequestWithContext(ctx, r.method, r.url, r.body)
	if err != nil {
		return nil, err
	}
	req.ContentLength = r.length
	maps.Copy(req.Header, r.header)
	token, err := t.authorize(ctx, req.Header)
	if err != nil {
		return nil, err
	}
	res, err := t.client.Do(req)
	if err != nil || token == nil {
		return res, err
	}
	if res.StatusCode == http.StatusUnauthorized {
		discard(res)
		return nil, t.tokens.refused(token)
	}
	t.tokens.accepted()
	return res, nil
}
