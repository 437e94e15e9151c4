// Package s3 is the store for Amazon S3 and the servers that speak its protocol. docs/s3.md describes the same to users.
//
// A bucket.VersionID is a hash of the ETag. A download is pinned by comparing that with its reply. A change first
// asks for the object, since its condition needs the ETag itself.
//
// Locks: conditions.checking is held across the requests of that check.
package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	awsconfig "github.com/aws/aws-sdk-go-v2/config"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"golang.org/x/sync/semaphore"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/endpoint"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

const (
	// firstRegion is tried if the user has named none. Amazon's answer names the right one, and most other servers take any.
	firstRegion = "us-east-1"
	// renewBefore is how long before their end temporary credentials are replaced.
	renewBefore = 2 * time.Minute
)

// Addressing says where a request names its bucket.
type Addressing string

// The ways of addressing. ByEndpoint is virtual for Amazon's own service, and by path for any other.
const (
	ByEndpoint Addressing = "auto"
	ByPath     Addressing = "path"
	ByHost     Addressing = "virtual"
)

// Options describes a client. What is left empty comes from the environment and the files of AWS's tools.
type Options struct {
	Endpoint, Region, Profile, UserAgent string
	Addressing                           Addressing
	Anonymous, RequesterPays             bool
	// Encryption is a value of the header x-amz-server-side-encryption, and KMSKey its key.
	Encryption, KMSKey string
	// ListMetadata has a listing ask for the metadata of each object for which the server gives none.
	ListMetadata bool
	// Unconditional allows writes to a server that ignores conditions.
	Unconditional bool
	Connections   request.Connections
	Log           *slog.Logger
}

// Client is the connection to one server. It is safe for concurrent use.
type Client struct {
	opts          Options
	api           *sdk.Client
	http          aws.HTTPClient
	endpoint      string // "" is Amazon's
	defaultRegion string
	credentials   aws.CredentialsProvider // nil for anonymous access
	conditions    conditions
	remembered    *remembered

	regions sync.Map     // by bucket, where Amazon has named one
	kind    atomic.Int32 // a serverKind
	// checksCRC32C means that the server has shown it. Until then an upload also carries an MD5, which costs far more.
	checksCRC32C atomic.Bool
}

// NewClient sends no request.
func NewClient(ctx context.Context, opts Options) (*Client, error) {
	dialer, err := opts.Connections.Dialer()
	if err != nil {
		return nil, err
	}
	configure := func(t *http.Transport) { opts.Connections.Configure(t, dialer) }
	loading := []func(*awsconfig.LoadOptions) error{
		awsconfig.WithHTTPClient(awshttp.NewBuildableClient().WithTransportOptions(configure).WithTimeout(opts.Connections.Timeout)),
		awsconfig.WithRegion(opts.Region), awsconfig.WithDefaultRegion(firstRegion), awsconfig.WithSharedConfigProfile(opts.Profile), awsconfig.WithLogger(logging.Nop{}),
		awsconfig.WithCredentialsCacheOptions(func(o *aws.CredentialsCacheOptions) { o.ExpiryWindow = renewBefore }),
		awsconfig.WithDefaultsMode(aws.DefaultsModeLegacy), // the mode "auto" would ask the metadata server
	}
	if opts.Anonymous {
		loading = append(loading, awsconfig.WithCredentialsProvider(aws.AnonymousCredentials{}))
	}
	shared, err := loadSettings(ctx, loading)
	if err != nil {
		return nil, fmt.Errorf("cannot read the settings of AWS: %w", err)
	}
	c := &Client{opts: opts, http: shared.HTTPClient, remembered: newRemembered(), conditions: conditions{checking: semaphore.NewWeighted(1)}}
	if !opts.Anonymous {
		c.credentials = ownErrors{shared.Credentials}
	}
	c.api = sdk.NewFromConfig(shared, func(o *sdk.Options) { err = c.adjust(o) })
	return c, err
}

func (c *Client) adjust(o *sdk.Options) error {
	if given := cmp.Or(c.opts.Endpoint, aws.ToString(o.BaseEndpoint)); given != "" {
		address, err := endpoint.Parse(given, "https")
		if err != nil {
			return fmt.Errorf("the endpoint of S3 is not valid: %w", err)
		}
		c.endpoint = strings.TrimSuffix(address.String(), "/")
		o.BaseEndpoint = &c.endpoint
	}
	c.defaultRegion = o.Region
	o.UsePathStyle = c.opts.Addressing == ByPath || c.opts.Addressing != ByHost && c.endpoint != ""
	o.Credentials, o.HTTPClient = c.credentials, smithyhttp.ClientDoFunc(c.send)
	o.Retryer, o.RetryMaxAttempts = aws.NopRetryer{}, 0 // package request repeats them
	o.RequestChecksumCalculation, o.ResponseChecksumValidation = aws.RequestChecksumCalculationWhenRequired, aws.ResponseChecksumValidationWhenRequired
	o.ContinueHeaderThresholdBytes = -1 // it would cost each part a round trip
	o.APIOptions = append(o.APIOptions, smithyhttp.SetHeaderValue("User-Agent", c.opts.UserAgent))
	if c.opts.RequesterPays {
		o.APIOptions = append(o.APIOptions, smithyhttp.SetHeaderValue("X-Amz-Request-Payer", "requester"))
	}
	return nil
}

func (c *Client) send(req *http.Request) (*http.Response, error) {
	res, err := c.http.Do(req)
	if err == nil && c.server() == standard {
		name, _, _ := strings.Cut(res.Header.Get("Server"), " ")
		c.kind.CompareAndSwap(int32(standard), int32(serverKinds[name]))
	}
	return res, err
}

// serverKind names the servers that differ from Amazon's in a way that matters here.
type serverKind int32

const (
	standard serverKind = iota
	// On minIO a listing can carry metadata, and a change of metadata copies nothing.
	minIO
	// seaweedFS lists "d/" before "d.txt", and can fail a true condition on the source of a copy.
	seaweedFS
)

var serverKinds = map[string]serverKind{"MinIO": minIO, "SeaweedFS": seaweedFS}

// server is standard until a reply has said otherwise.
func (c *Client) server() serverKind { return serverKind(c.kind.Load()) }

// unsignedBody spares an upload a second pass over its data. Its checksum is in a header, which is signed.
func unsignedBody(o *sdk.Options) {
	o.APIOptions = append(o.APIOptions, v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware)
}

// Endpoint returns the server's URL, or "" for Amazon's own service.
func (c *Client) Endpoint() string { return c.endpoint }

// Capabilities is the same for every bucket.
func Capabilities() bucket.Capabilities {
	return bucket.Capabilities{SparseListings: true, PatchCopies: true, SmallMetadata: true}
}

// Probe returns nil once a bucket has answered for dir.
func (c *Client) Probe(ctx context.Context, name, dir string, runner *request.Runner) error {
	if strings.HasSuffix(name, "--x-s3") {
		return fmt.Errorf("%s is a directory bucket of S3 Express, whose listings are not sorted; mount a general purpose bucket", bucket.URL(name, ""))
	}
	err := c.checkCredentials(ctx, runner.Deadline)
	if err != nil {
		return err
	}
	_, err = c.newStore(name, dir, runner).listOnce(ctx, &sdk.ListObjectsV2Input{Prefix: &dir, Delimiter: new("/"), MaxKeys: new(int32(1))}, false)
	if errors.Is(err, bucket.ErrNotFound) {
		return bucket.Errorf(bucket.ErrNotFound, "the bucket %s does not exist", bucket.URL(name, ""))
	}
	return err
}
