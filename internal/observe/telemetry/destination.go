package telemetry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/auth/credentials"
	"cloud.google.com/go/auth/httptransport"
	"go.opentelemetry.io/contrib/detectors/gcp"
	"go.opentelemetry.io/otel/sdk/resource"

	"github.com/cistern-fs/cistern/internal/bucket/endpoint"
)

const cloudScope = "https://www.googleapis.com/auth/cloud-platform"

// destination is where one signal goes. Only Google's servers are sent credentials.
type destination struct {
	url         *url.URL // nil leaves it to the library's environment variables
	project     string
	credentials *auth.Credentials // or nil
}

// locate takes a URL, or a host that is reached by TLS unless it is this machine.
func (e *Exporters) locate(ctx context.Context, address, project string) (to destination, err error) {
	to.project = cmp.Or(project, os.Getenv("GOOGLE_CLOUD_PROJECT"))
	if address == "" {
		return to, nil
	}
	to.url, err = parseAddress(address)
	if err != nil || to.url.Scheme != "https" || !strings.HasSuffix(to.url.Hostname(), ".googleapis.com") {
		return to, err
	}
	to.credentials, err = e.findCredentials()
	if err != nil {
		return to, err
	}
	if project == "" {
		theirs, _ := to.credentials.ProjectID(ctx)
		to.project = cmp.Or(theirs, to.project)
	}
	return to, nil
}

func parseAddress(address string) (*url.URL, error) {
	u, err := endpoint.Parse(address, "https")
	if err != nil {
		return nil, fmt.Errorf("the endpoint is not valid; %w", err)
	}
	ip, _ := netip.ParseAddr(u.Hostname())
	if ip.IsLoopback() || ip.IsUnspecified() || u.Hostname() == "localhost" {
		return endpoint.Parse(address, "http")
	}
	return u, nil
}

// findCredentials leaves the library's errors out, since they may quote a key.
func (e *Exporters) findCredentials() (*auth.Credentials, error) {
	options := &credentials.DetectOptions{Scopes: []string{cloudScope}}
	switch {
	case e.opts.KeyFile != "":
		found, err := credentials.NewCredentialsFromFile(credentials.ServiceAccount, e.opts.KeyFile, options)
		if err == nil {
			return found, nil
		}
	case !e.opts.NoMetadataServer:
		found, err := credentials.DetectDefault(options)
		if err == nil {
			return found, nil
		}
	}
	return nil, errors.New("there are no credentials for Google Cloud; give --key-file the JSON key of a service account")
}

// detectors find the machine or pod that Google Cloud files a signal under.
func (e *Exporters) detectors(to destination) []resource.Detector {
	if to.credentials == nil || e.opts.NoMetadataServer {
		return nil
	}
	return []resource.Detector{gcp.NewDetector()}
}

// otlpOptions makes the options of one of the three OTLP exporters, whose types differ.
func otlpOptions[Option any](to destination, path string, withURL func(string) Option, withClient func(*http.Client) Option) (options []Option, _ error) {
	if to.url != nil {
		full := *to.url
		full.Path = cmp.Or(strings.TrimSuffix(full.Path, "/"), path)
		options = append(options, withURL(full.String()))
	}
	if to.credentials == nil {
		return options, nil
	}
	client, err := httptransport.NewClient(&httptransport.Options{Credentials: to.credentials, DisableTelemetry: true})
	return append(options, withClient(client)), err
}
