package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

// maxTries covers the servers of earlier mounts on the same device, each of which hangs up once and stops listening.
const maxTries = 8

// ErrEnded is for a command whose server went away.
var ErrEnded = errors.New("the mount ended before the command did")

var errTooLarge = fmt.Errorf("the request is larger than %d MiB; name directories, or split the list", MaxRequestBytes>>20)

// Client speaks to one mount.
type Client struct {
	mount mounttable.Entry
	http  *http.Client
}

// NewClient connects at each call.
func NewClient(mount mounttable.Entry) *Client {
	c := &Client{mount: mount}
	c.http = &http.Client{Transport: &http.Transport{DialContext: c.dial, DisableKeepAlives: true}}
	return c
}

// Status passes each report on.
func (c *Client) Status(ctx context.Context, r StatusRequest, report func(Status)) error {
	return post(ctx, c, "/status", r, report)
}

// Warm returns when the mount has loaded everything.
func (c *Client) Warm(ctx context.Context, r WarmRequest, report func(Progress)) error {
	return post(ctx, c, "/warm", r, report)
}

// Invalidate returns when the kernel's caches have been dropped too.
func (c *Client) Invalidate(ctx context.Context, r PathsRequest) error {
	return post(ctx, c, "/invalidate", r, func(Progress) {})
}

// Unpin reports the pins that the mount has removed.
func (c *Client) Unpin(ctx context.Context, r PathsRequest, report func(Progress)) error {
	return post(ctx, c, "/unpin", r, report)
}

// Pins passes each pin on.
func (c *Client) Pins(ctx context.Context, r PathsRequest, report func(Pin)) error {
	return post(ctx, c, "/pins", r, report)
}

// KeepPins removes the pins of all other owners.
func (c *Client) KeepPins(ctx context.Context, r OwnersRequest) error {
	return post(ctx, c, "/keep-pins", r, func(Progress) {})
}

// Evict reports what the mount has removed from its cache.
func (c *Client) Evict(ctx context.Context, r PathsRequest, report func(Progress)) error {
	return post(ctx, c, "/evict", r, report)
}

// Flush returns when the bucket has the changes, or cannot be given them.
func (c *Client) Flush(ctx context.Context, r FlushRequest, report func(FlushProgress)) error {
	return post(ctx, c, "/flush", r, report)
}

// Upgrade returns when the old server has left the mount. That may cut its reply short, which gives ErrEnded.
func (c *Client) Upgrade(ctx context.Context, r UpgradeRequest) error {
	return post(ctx, c, "/upgrade", r, func(Progress) {})
}

// Describe returns what the mount shows, and its settings.
func (c *Client) Describe(ctx context.Context) (d Description, err error) {
	reply, err := c.send(ctx, http.MethodGet, "/description", nil)
	if err != nil {
		return d, err
	}
	defer reply.Close()
	err = json.NewDecoder(reply).Decode(&d)
	return d, err
}

// Done returns a reader that ends once the mount's process has finished its work.
func (c *Client) Done(ctx context.Context) (io.ReadCloser, error) {
	return c.send(ctx, http.MethodGet, "/done", nil)
}

// Metrics returns the mount's metrics in Prometheus's text format.
func (c *Client) Metrics(ctx context.Context) (io.ReadCloser, error) {
	return c.send(ctx, http.MethodGet, "/metrics", nil)
}

// Profile returns one of the profiles of runtime/pprof, such as "heap" or "profile?seconds=10".
func (c *Client) Profile(ctx context.Context, name string) (io.ReadCloser, error) {
	return c.send(ctx, http.MethodGet, "/debug/pprof/"+name, nil)
}

func (c *Client) send(ctx context.Context, method, path string, body []byte) (io.ReadCloser, error) {
	reply, err := c.exchange(ctx, method, path, body)
	for try := 1; try < maxTries && err != nil && ctx.Err() == nil && !errors.As(err, new(dialError)); try++ {
		reply, err = c.exchange(ctx, method, path, body)
	}
	if err != nil {
		return nil, err
	}
	if reply.StatusCode != http.StatusOK {
		_ = reply.Body.Close()
		return nil, fmt.Errorf("the mount at %s has refused the request (%s)", c.mount.Dir, reply.Status)
	}
	return reply.Body, nil
}

// exchange returns its error without the URL, which means nothing to a user.
func (c *Client) exchange(ctx context.Context, method, path string, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://cistern"+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	reply, err := c.http.Do(req)
	return reply, errors.Unwrap(err)
}

func post[R request, T reported](ctx context.Context, c *Client, path string, r R, report func(T)) error {
	body, err := json.Marshal(r)
	if err != nil {
		return err
	}
	if len(body) > MaxRequestBytes {
		return errTooLarge
	}
	reply, err := c.send(ctx, http.MethodPost, path, body)
	if err != nil {
		return err
	}
	defer reply.Close()
	for lines := json.NewDecoder(reply); ; {
		var l line[T]
		switch err := lines.Decode(&l); {
		case ctx.Err() != nil:
			return ctx.Err()
		case err != nil:
			return ErrEnded
		case l.Error != "":
			return errors.New(l.Error)
		case l.Done:
			return nil
		case l.Report != nil:
			report(*l.Report)
		}
	}
}
