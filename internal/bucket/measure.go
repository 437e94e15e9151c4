package bucket

import (
	"context"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// ForComparing returns a copy of live that can be compared with c, and must be used for nothing else. If only a checksum could tell
// the two apart and the store has given none, it downloads the object.
func ForComparing(ctx context.Context, b Reader, live *Object, c Content) (*Object, error) {
	if live.HasCRC32C() || live.Appendable || live.Size != c.Size {
		return live, nil
	}
	sum, err := DownloadChecksum(ctx, b, Range{Name: live.Name, VersionID: live.VersionID, Length: live.Size, ToEnd: true})
	if err != nil {
		return nil, err
	}
	measured := *live
	measured.Checksum, measured.ChecksumKind = sum, CRC32C
	return &measured, nil
}

// ProveHolds is Holds for an object whose checksum the store may not have given.
func ProveHolds(ctx context.Context, b Reader, live *Object, c Content) (bool, error) {
	compared, err := ForComparing(ctx, b, live, c)
	return err == nil && compared.Holds(c), err
}

// DownloadChecksum returns the CRC32C of a range.
func DownloadChecksum(ctx context.Context, b Reader, r Range) (uint32, error) {
	if r.Length == 0 {
		return checksum.Of(nil), nil
	}
	body, err := b.Read(ctx, r)
	if err != nil {
		return 0, err
	}
	defer body.Close()
	return checksum.OfReader(body)
}
