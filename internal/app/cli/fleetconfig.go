package cli

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/fleet"
)

// parseEach parses the values of a flag that may be repeated.
func parseEach[T any](texts []string, parse func(string) (T, error)) (values []T, err error) {
	for _, text := range texts {
		value, err := parse(text)
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}

func parseServedBucket(text string) (string, error) {
	name, err := config.ParseBucket(text)
	if name == "" {
		return "", fmt.Errorf("--bucket cannot be %q; use the name of one whole bucket", text)
	}
	return name, err
}

func parseWitness(text string) (fleet.Witness, error) {
	u, err := config.ParseObjectURL(text)
	if err != nil {
		return fleet.Witness{}, fmt.Errorf("--witness: %w", err)
	}
	if bucket.IsS3(u.Bucket) {
		return fleet.Witness{}, errors.New("--witness: a fleet cache works only with Cloud Storage")
	}
	return fleet.Witness{Bucket: u.Bucket, Name: u.Name}, nil
}

func fleetConfigCommand() *cobra.Command {
	c := &cobra.Command{
		Use:     "config --bucket=NAME --listen=ADDRESS --dir=DIR --max-size-mb=N [flags]",
		Short:   "Print the configuration of an nginx node",
		Long:    "Print a whole configuration for `nginx -c FILE`. It makes DIR if that is missing. Run by root, nginx works as the owner of DIR.",
		Example: "  cistern fleet config --bucket=my-bucket --listen=8443 --dir=/mnt/ssd/fleet --max-size-mb=3000000 --tls-cert-file=node.crt --tls-key-file=node.key",
		Args:    operands(0, 0),
	}
	var node fleet.NodeConfig
	flags := c.Flags()
	flags.SortFlags = false
	buckets := flags.StringSlice("bucket", nil, "serve the bucket with this `NAME`; repeat it for more")
	flags.StringVar(&node.Listen, "listen", "", "serve on this `ADDRESS`, which is PORT or HOST:PORT")
	flags.StringVar(&node.Dir, "dir", "", "keep all of the node's files in `DIR`")
	flags.Int64Var(&node.MaxSizeMB, "max-size-mb", 0, "keep at most `N` MiB of slices")
	flags.StringVar(&node.CertFile, "tls-cert-file", "", "serve TLS with the certificate in this `FILE`; without TLS, mounts send no token")
	flags.StringVar(&node.KeyFile, "tls-key-file", "", "the `FILE` with its key")
	witnesses := flags.StringArray("witness", nil, "let whoever may read the object at this `URL` read all that is cached in and below its directory; repeat it for more")
	trusting := flags.Bool("no-access-checks", false, "serve what is cached to anyone who can connect, for a fleet that is one trust domain")
	flags.StringVar(&node.Endpoint, "custom-endpoint", fleet.DefaultEndpoint, "download from this `URL`")
	flags.StringVar(&node.CAFile, "endpoint-ca-file", fleet.DefaultCAFile, "trust the authorities in this `FILE` for that URL")
	dnsServers := flags.StringSlice("dns-server", nil, "look that URL's host up at this `ADDRESS` (default: those in /etc/resolv.conf)")
	flags.BoolVar(&node.IPv6, "ipv6", false, "use that host's IPv6 addresses too")
	output := flags.String("output", "", "write it to this `FILE` instead")
	c.RunE = func(c *cobra.Command, _ []string) (err error) {
		if len(*buckets) == 0 || node.Listen == "" || node.Dir == "" || !flags.Changed("max-size-mb") {
			return errors.New("give --bucket, --listen, --dir and --max-size-mb; see cistern fleet config --help")
		}
		var bucketErr, witnessErr, dnsErr error
		node.Buckets, bucketErr = parseEach(*buckets, parseServedBucket)
		node.Witnesses, witnessErr = parseEach(*witnesses, parseWitness)
		node.DNSServers, dnsErr = parseEach(*dnsServers, fleet.ParseDNSServer)
		err = cmp.Or(bucketErr, witnessErr, dnsErr)
		node.AccessChecks = !*trusting
		for _, path := range []*string{&node.Dir, &node.CertFile, &node.KeyFile, &node.CAFile} {
			if *path != "" && err == nil {
				*path, err = filepath.Abs(*path)
			}
		}
		if err != nil {
			return err
		}
		err = node.UseOwnerOfDir()
		if err != nil {
			return err
		}
		var text bytes.Buffer
		err = node.Write(&text)
		if err != nil {
			return err
		}
		dirErr := os.MkdirAll(node.Dir, 0o700)
		if dirErr != nil { // the configuration may be for another machine
			warn(c, dirErr.Error()+"; make it before nginx starts")
		}
		if node.User == "root" {
			warn(c, "nginx will work as root, who owns "+node.Dir+"; give that to another user first")
		}
		if *output != "" {
			return os.WriteFile(*output, text.Bytes(), 0o644)
		}
		_, err = text.WriteTo(c.OutOrStdout())
		return err
	}
	return c
}
