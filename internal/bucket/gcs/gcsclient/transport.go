package gcsclient

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"time"

	"cloud.google.com/go/storage"
)

const (
	defaultIdleConns = 100
	connectTimeout   = 30 * time.Second
	idleTimeout      = 90 * time.Second
)

// transport adds the headers that every request carries.
type transport struct {
	base           *http.Transport
	dialer         *net.Dialer
	tokens         *tokenCache // nil for anonymous access
	userAgent      string
	billingProject string
}

func newTransport(o Options) (*transport, error) {
	dialer := &net.Dialer{Timeout: connectTimeout}
	if o.LocalAddress != "" {
		ip, err := netip.ParseAddr(o.LocalAddress)
		if err != nil {
			return nil, fmt.Errorf("the local address %q is not an IP address; give one of this machine's", o.LocalAddress)
		}
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, 0))
	}
	idle := o.MaxIdleConns
	if idle <= 0 {
		idle = defaultIdleConns
	}
	// HTTP/2 would put parallel downloads on one connection, and so under one connection's limit.
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(o.HTTP2)
	t := &transport{dialer: dialer, userAgent: o.UserAgent, billingProject: o.BillingProject, base: &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         dialer.DialContext,
		Protocols:           &protocols,
		MaxConnsPerHost:     o.MaxConns,
		MaxIdleConnsPerHost: idle,
		IdleConnTimeout:     idleTimeout,
		TLSHandshakeTimeout: connectTimeout,
		DisableCompression:  true,
		// Without pings, every retry would go to the same dead connection.
		HTTP2: &http.HTTP2Config{SendPingTimeout: 5 * time.Second, PingTimeout: 5 * time.Second},
	}}
	if o.Anonymous {
		return t, nil
	}
	var err error
	t.tokens, err = newTokenCache(o, storage.ScopeFullControl) // changing metadata needs no less
	return t, err
}

func (t *transport) RoundTrip(original *http.Request) (*http.Response, error) {
	if reopensDownload(original) {
		return nil, errCutBody
	}
	res, err := t.send(original)
	if err == nil && original.Header.Get("Range") != "" {
		adaptDownload(res)
	}
	return res, err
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

func (t *transport) send(original *http.Request) (*http.Response, error) {
	req := new(*original)
	req.Header = original.Header.Clone()
	token, err := t.authorize(req.Context(), req.Header)
	if err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, err
	}
	if token == nil {
		return t.base.RoundTrip(req)
	}
	res, err := t.base.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if res.StatusCode == http.StatusUnauthorized {
		discard(res)
		return nil, t.tokens.refused(token)
	}
	t.tokens.accepted()
	return res, nil
}
