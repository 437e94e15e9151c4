package bucket

import (
	"context"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// ForComparing returns a copy of live that can be compared with c, and must be used for nothing else. If only a checksum could tell
// the two apart and the store has given none, it downloads the object. If that fails, the copy has no checksum either.
func ForComparing(ctx context.Context, b Reader, live *Object, c Content) *Object {
	if live.HasCRC32C() || live.Appendable || live.Size != c.Size {
		return live
	}
	sum, err := downloadChecksum(ctx, b, live)
	if err != nil {
		return live
	}
	measured := *live
	measured.Checksum, measured.ChecksumKind = sum, CRC32C
	return &measured
}

func downloadChecksum(ctx context.Context, b Reader, o *Object) (uint32, error) {
	if o.Size == 0 {
		return checksum.Of(nil), nil
	}
	body, err := b.Read(ctx, Range{Name: o.Name, VersionID: o.VersionID, Length: o.Size, ToEnd: true})
	if err != nil {
		return 0, err
	}
	defer body.Close()
	return checksum.OfReader(body)
}
