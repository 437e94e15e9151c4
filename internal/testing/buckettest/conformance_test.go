package buckettest_test

import (
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestStoresInMemoryConform(t *testing.T) {
	for name, c := range map[string]struct {
		plain, hierarchical, zonal bool
	}{
		"plain":        {plain: true},
		"flat":         {},
		"hierarchical": {hierarchical: true},
		"zonal":        {hierarchical: true, zonal: true},
	} {
		t.Run(name, func(t *testing.T) {
			buckettest.Conform(t, func(*testing.T) bucket.Bucket {
				b := buckettest.New()
				b.Plain, b.Hierarchical, b.Zonal = c.plain, c.hierarchical, c.zonal
				return b.Open(b, "data", "")
			})
		})
	}
}
