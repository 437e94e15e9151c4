package gcsclient

import (
	"context"
	"net/url"
	"sync"
)

// Endpoint lets a test see the default endpoint without sending a request to it.
func (c *Client) Endpoint() string { return c.root.String() }

// UseAsDirectPath has a local server stand in for DirectPath, which only Google's endpoint has. It comes before any call.
func (c *Client) UseAsDirectPath(ctx context.Context, o Options, host string) error {
	ordinary, _ := routes(o, c.root, c.transport)
	direct, _ := routes(o, &url.URL{Scheme: "http", Host: host}, c.transport)
	ch, err := newChannel(ctx, o, ordinary, direct)
	c.dial = sync.OnceValues(func() (*channel, error) { return ch, err })
	c.dialled.Swap(ch).close()
	return err
}
