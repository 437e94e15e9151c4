package format

import (
	"context"
	"maps"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// Stamped returns a target whose metadata holds a time, unless it has one. The time tells the object apart from another client's with the same content.
func Stamped(name string, metadata map[string]string, now time.Time) bucket.Target {
	all := map[string]string{KeyMtime: MtimeText(Nanos(now))}
	maps.Copy(all, metadata)
	return bucket.Target{Name: name, Attrs: bucket.Attrs{Metadata: all}}
}

// PutText creates a small object.
func PutText(ctx context.Context, b bucket.Bucket, name, body string, metadata map[string]string, now time.Time) (*bucket.Object, error) {
	content := bucket.Content{Size: int64(len(body)), CRC32C: checksum.Of([]byte(body))}
	return bucket.Put(ctx, b, Stamped(name, metadata, now), strings.NewReader(body), content)
}
