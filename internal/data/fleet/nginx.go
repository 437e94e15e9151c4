package fleet

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"net/url"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"text/template"
	"unicode"
)

const (
	// DefaultEndpoint is Google's service.
	DefaultEndpoint = "https://storage.googleapis.com"
	// DefaultCAFile holds the authorities of Debian and its relatives.
	DefaultCAFile = "/etc/ssl/certs/ca-certificates.crt"

	// checkSeconds is how long an access check holds, and so how long a revoked token still works.
	checkSeconds = 60
	// maxSizeMB is a pebibyte.
	maxSizeMB = 1 << 30
	// A MiB of nginx's index holds 8,000 slices, so these allow for files of 32 KiB on average.
	cacheMBPerKeysMB     = 256
	minKeysMB, maxKeysMB = 16, 8192
	// A node evicts to keep some of the disk free, for the slices that are arriving.
	maxMinFreeMB = 1024
	maxFiles     = 65536
)

//go:embed nginx.conf.in
var nginxTemplate string

// NodeConfig describes one node. Its paths are absolute.
type NodeConfig struct {
	Listen            string // PORT, :PORT or HOST:PORT
	Dir               string
	MaxSizeMB         int64
	Buckets           []string         // it serves no others
	Endpoint          string           // only its scheme and host count
	DNSServers        []netip.AddrPort // for Endpoint; none is those of this machine
	IPv6              bool             // whether Endpoint's IPv6 addresses are used too
	CAFile            string           // for Endpoint
	CertFile, KeyFile string           // "" is no TLS
	AccessChecks      bool
	Witnesses         []Witness
	User, Group       string // of the workers; "" leaves it to nginx
}

// nginxValues is what nginx.conf.in needs.
type nginxValues struct {
	NodeConfig
	origin
	WitnessRules                                         []witnessRule
	KeysMB, MinFreeMB, MaxFiles, SliceSize, CheckSeconds int64
}

// Write checks c, and writes a whole configuration for nginx.
func (c NodeConfig) Write(w io.Writer) error {
	err := c.check()
	if err != nil {
		return err
	}
	c.Listen, err = listenAddress(c.Listen)
	if err != nil {
		return err
	}
	service, err := c.locateOrigin()
	if err != nil {
		return err
	}
	rules, err := c.witnessRules()
	if err != nil {
		return err
	}
	values := nginxValues{
		NodeConfig: c, origin: service, WitnessRules: rules,
		KeysMB: min(max(c.MaxSizeMB/cacheMBPerKeysMB, minKeysMB), maxKeysMB), MinFreeMB: min(c.MaxSizeMB/16+1, maxMinFreeMB),
		MaxFiles: maxFiles, SliceSize: SliceSize, CheckSeconds: checkSeconds,
	}
	functions := template.FuncMap{
		"quote":      quote,
		"file":       func(name string) string { return quote(filepath.Join(c.Dir, name)) },
		"startsWith": func(prefix string) string { return quote("~^" + regexp.QuoteMeta(prefix)) },
	}
	return template.Must(template.New("").Funcs(functions).Parse(nginxTemplate)).Execute(w, values)
}

func (c NodeConfig) check() error {
	if c.MaxSizeMB < 1 || c.MaxSizeMB > maxSizeMB {
		return fmt.Errorf("--max-size-mb cannot be %d; use a whole number from 1 to %d", c.MaxSizeMB, maxSizeMB)
	}
	if len(c.Buckets) == 0 {
		return errors.New("give --bucket for each bucket that the node is to serve")
	}
	if (c.CertFile == "") != (c.KeyFile == "") {
		return errors.New("TLS needs both --tls-cert-file and --tls-key-file")
	}
	for _, path := range []string{c.Dir, c.CAFile, c.CertFile, c.KeyFile} {
		if strings.Contains(path, "$") || strings.ContainsFunc(path, unicode.IsControl) {
			return fmt.Errorf("nginx cannot take the path %q; use one without $ or control characters", path)
		}
	}
	return nil
}

func quote(s string) string { return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(s) + `"` }

func portOf(u *url.URL) string {
	return cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])
}

var plainHost = regexp.MustCompile(`^[\w.:-]*$`)

func listenAddress(text string) (string, error) {
	address := strings.TrimSpace(text)
	if !strings.Contains(address, ":") {
		address = ":" + address
	}
	host, port, splitErr := net.SplitHostPort(address)
	number, portErr := strconv.ParseUint(port, 10, 16)
	if splitErr != nil || portErr != nil || number == 0 || !plainHost.MatchString(host) {
		return "", fmt.Errorf("--listen cannot be %q; use PORT or HOST:PORT, such as 10.0.0.5:8443", text)
	}
	return net.JoinHostPort(cmp.Or(host, "*"), port), nil
}
