package fleet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket/endpoint"
)

const (
	resolvConf = "/etc/resolv.conf"
	dnsPort    = 53
)

// origin is the service as a node reaches it.
type origin struct {
	Scheme, Host, ServerName string
	Address                  string           // HOST:PORT
	Resolvers                []netip.AddrPort // none if Address cannot change
}

func (c NodeConfig) locateOrigin() (origin, error) {
	u, err := endpoint.Parse(c.Endpoint, "https")
	if err != nil || !plainHost.MatchString(u.Hostname()) {
		return origin{}, fmt.Errorf("--custom-endpoint cannot be %q; %w", c.Endpoint, endpoint.ErrInvalid)
	}
	name := u.Hostname()
	o := origin{Scheme: u.Scheme, Host: u.Host, ServerName: name, Address: net.JoinHostPort(name, portOf(u))}
	if name == "localhost" || net.ParseIP(name) != nil {
		return o, nil
	}
	o.Resolvers = c.DNSServers
	if len(o.Resolvers) == 0 {
		// nginx does not read this file itself.
		text, _ := os.ReadFile(resolvConf)
		o.Resolvers = nameservers(string(text))
	}
	if len(o.Resolvers) == 0 {
		return origin{}, errors.New(resolvConf + " names no DNS server that nginx can use; give --dns-server")
	}
	return o, nil
}

// nameservers returns the servers in the text of a resolv.conf that nginx can use.
func nameservers(text string) (servers []netip.AddrPort) {
	for line := range strings.Lines(text) {
		words := strings.Fields(line)
		if len(words) < 2 || words[0] != "nameserver" {
			continue
		}
		server, err := ParseDNSServer(words[1])
		if err == nil {
			servers = append(servers, server)
		}
	}
	return servers
}

// ParseDNSServer takes an IP address with or without a port. It refuses an IPv6 zone, as nginx does.
func ParseDNSServer(text string) (netip.AddrPort, error) {
	server, err := netip.ParseAddrPort(text)
	if err != nil {
		address, _ := netip.ParseAddr(text)
		server = netip.AddrPortFrom(address, dnsPort)
	}
	if !server.IsValid() || server.Port() == 0 || server.Addr().Zone() != "" {
		return netip.AddrPort{}, fmt.Errorf("--dns-server cannot be %q; use IP or IP:PORT", text)
	}
	return server, nil
}
