package request

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"time"
)

const defaultIdleConns = 100

// The timeouts of any connection.
const (
	ConnectTimeout = 30 * time.Second
	IdleTimeout    = 90 * time.Second
)

// Connections describes how a store's server is reached over HTTP.
type Connections struct {
	LocalAddress           string
	HTTP2                  bool
	MaxConns, MaxIdleConns int           // 0 is no limit, and a default
	Timeout                time.Duration // of one request; 0 is none
}

// Dialer connects from the local address.
func (c Connections) Dialer() (*net.Dialer, error) {
	dialer := &net.Dialer{Timeout: ConnectTimeout}
	if c.LocalAddress != "" {
		ip, err := netip.ParseAddr(c.LocalAddress)
		if err != nil {
			return nil, fmt.Errorf("the local address %q is not an IP address; give one of this machine's", c.LocalAddress)
		}
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(ip, 0))
	}
	return dialer, nil
}

// Configure sets up a transport, and leaves its settings for TLS alone.
func (c Connections) Configure(t *http.Transport, dialer *net.Dialer) {
	// HTTP/2 would put parallel downloads on one connection, and so under one connection's limit.
	t.Protocols = new(http.Protocols)
	t.Protocols.SetHTTP1(true)
	t.Protocols.SetHTTP2(c.HTTP2)
	t.Proxy, t.DialContext, t.DisableCompression = http.ProxyFromEnvironment, Buffered(dialer.DialContext), true
	t.MaxConnsPerHost, t.MaxIdleConns, t.MaxIdleConnsPerHost = c.MaxConns, 0, cmp.Or(max(c.MaxIdleConns, 0), defaultIdleConns)
	t.IdleConnTimeout, t.TLSHandshakeTimeout = IdleTimeout, ConnectTimeout
	// Without pings, every retry would go to the same dead connection.
	t.HTTP2 = &http.HTTP2Config{SendPingTimeout: 5 * time.Second, PingTimeout: 5 * time.Second}
}
