// Package endpoint parses the address of a service, as a user writes it.
package endpoint

import (
	"errors"
	"net/url"
	"strings"
)

// ErrInvalid is the only error. It does not quote the address, which may hold a secret.
var ErrInvalid = errors.New("use HOST:PORT or an http:// or https:// URL")

// Parse accepts an http:// or https:// URL that has a host. An address without a scheme gets defaultScheme,
// and is refused if that is "".
func Parse(address, defaultScheme string) (*url.URL, error) {
	address = strings.TrimSpace(address)
	if !strings.Contains(address, "://") {
		address = defaultScheme + "://" + address
	}
	u, err := url.Parse(address)
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, ErrInvalid
	}
	return u, nil
}
