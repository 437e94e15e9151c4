package endpoint_test

import (
	"errors"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket/endpoint"
)

func TestParse(t *testing.T) {
	for _, c := range []struct{ address, defaultScheme, want string }{
		{"cache-1:8443", "https", "https://cache-1:8443"},
		{" [::1]:80/a ", "http", "http://[::1]:80/a"},
		{"HTTP://localhost/storage/v1/", "https", "http://localhost/storage/v1/"},
		{"https://cache-1", "", "https://cache-1"},
	} {
		u, err := endpoint.Parse(c.address, c.defaultScheme)
		if err != nil || u.String() != c.want {
			t.Errorf("%+v: got %v, %v", c, u, err)
		}
	}
}

func TestParseRefuses(t *testing.T) {
	for address, defaultScheme := range map[string]string{"": "https", ":80": "https", "a b": "https", "ftp://host": "https", "http://": "https", "host": ""} {
		u, err := endpoint.Parse(address, defaultScheme)
		if !errors.Is(err, endpoint.ErrInvalid) {
			t.Errorf("%q: got %v, %v", address, u, err)
		}
	}
}
