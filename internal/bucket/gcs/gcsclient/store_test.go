package gcsclient_test

import (
	"log/slog"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestStoreConforms(t *testing.T) {
	log := slog.New(slog.DiscardHandler)
	runner := &request.Runner{Policy: request.Policy{MaxAttempts: 1}, Metrics: metrics.New(), Log: log}
	for name, create := range map[string]func(*gcssim.Server, string) *gcssim.Bucket{
		"flat": (*gcssim.Server).Bucket, "hierarchical": (*gcssim.Server).HierarchicalBucket, "zonal": (*gcssim.Server).ZonalBucket,
	} {
		t.Run(name, func(t *testing.T) {
			overBoth(t, func(t *testing.T, grpc bool) {
				buckettest.Conform(t, func(t *testing.T) bucket.Bucket {
					s := startServer(t)
					create(s, "data").RedirectsAppends = true
					client := newClient(t, gcsclient.Options{Endpoint: s.Endpoint, Anonymous: true, GRPC: grpc})
					can, err := client.Probe(t.Context(), "data", "", runner)
					check(t, err)
					return client.Open(gcs.Options{Name: "data", Capabilities: can, Log: log}, runner)
				})
			})
		})
	}
}
