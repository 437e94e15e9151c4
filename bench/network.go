package main

import (
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const (
	zonalLatency = time.Millisecond
	// On the wide network each stream is this many times as slow. Two cores then need as many streams to stay busy as 32 cores do otherwise.
	wideness = 16
)

// network is the protocol, the speed and the kind of bucket.
type network int

const (
	overHTTP network = iota
	overTLS
	wideHTTP
	overGRPC
	zonalOverGRPC
	onS3
)

func (n network) usesGRPC() bool { return n == overGRPC || n == zonalOverGRPC }

func (n network) shape() gcssim.Shape {
	shape := gcssim.Regional
	switch n {
	case wideHTTP:
		shape.StreamRate /= wideness
	case zonalOverGRPC:
		shape.Latency = zonalLatency
	default:
	}
	return shape
}

// service is a simulated bucket on one network.
type service struct {
	*gcssim.Server
	network
	bucket *gcssim.Bucket
	s3     *s3Service       // It has a copy of the bucket, and is nil on the other networks.
	secure *httptest.Server // It serves the same bucket over TLS, and is nil on the other networks.
}

func startService(n network) (*service, error) {
	server, err := gcssim.Start()
	if err != nil {
		return nil, err
	}
	server.SetShape(n.shape())
	s := &service{Server: server, network: n}
	if n == zonalOverGRPC {
		s.bucket = server.ZonalBucket(bucketName)
	} else {
		s.bucket = server.Bucket(bucketName)
	}
	if n == overTLS {
		s.secure = httptest.NewTLSServer(server)
	}
	if n == onS3 {
		s.s3, err = startS3(n.shape())
	}
	return s, err
}

// seenBy returns the service as c uses it.
func (s *service) seenBy(c contender) *service {
	if c.program == onGCS {
		return &service{Server: s.Server, network: overHTTP, bucket: s.bucket}
	}
	return s
}

// Take returns the traffic since the last call.
func (s *service) Take() gcssim.Stats {
	if s.s3 != nil {
		return s.s3.proxy.Take()
	}
	return s.Server.Take()
}

// Settle is Take, once the mount is idle.
func (s *service) Settle() gcssim.Stats {
	if s.s3 != nil {
		return s.s3.proxy.Settle()
	}
	return s.Server.Settle()
}

// keepOnly removes what a workload has written. names is sorted.
func (s *service) keepOnly(names []string) error {
	for _, name := range s.bucket.Names() {
		if _, found := slices.BinarySearch(names, name); !found {
			s.bucket.Delete(name)
		}
	}
	if s.s3 != nil {
		return s.s3.keepOnly(names)
	}
	return nil
}

func (s *service) Close() {
	if s.s3 != nil {
		s.s3.close()
	}
	if s.secure != nil {
		s.secure.CloseClientConnections()
		s.secure.Close()
	}
	s.Server.Close()
}

// url is the start of every URL of the HTTP APIs.
func (s *service) url() string {
	if s.secure != nil {
		return s.secure.URL
	}
	return "http://" + s.Host
}

// endpoint is what a mount is pointed at.
func (s *service) endpoint() string {
	if s.s3 != nil {
		return s.s3.proxy.URL
	}
	if s.usesGRPC() {
		return strings.Replace(s.Host, "127.0.0.1", "localhost", 1) // gcsfuse refuses an IP address here.
	}
	return s.url() + "/storage/v1/"
}

// client trusts the service, and keeps a connection for each stream.
func (s *service) client(streams int) *http.Client {
	transport := &http.Transport{}
	if s.secure != nil {
		transport = s.secure.Client().Transport.(*http.Transport).Clone()
	}
	transport.MaxIdleConnsPerHost = streams
	return &http.Client{Transport: transport}
}

// environment makes another program trust the service. It writes the certificate to dir.
func (s *service) environment(dir string) ([]string, error) {
	if s.secure == nil {
		return os.Environ(), nil
	}
	file := filepath.Join(dir, "service.crt")
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.secure.Certificate().Raw})
	return append(os.Environ(), "SSL_CERT_FILE="+file), os.WriteFile(file, certificate, 0o644)
}
