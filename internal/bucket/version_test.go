package bucket

import "testing"

func TestSizeNeverShrinksWithinAVersion(t *testing.T) {
	short, long := Version{VersionID: 1, Size: 1, Appendable: true}, Version{VersionID: 1, Size: 2, Appendable: true}
	final, listed := Version{VersionID: 1, Size: 2, Checksum: 7, ChecksumKind: CRC32C}, Version{VersionID: 1, Size: 2}
	other := Version{VersionID: 2, Size: 1, Appendable: true}
	for _, c := range []struct{ now, earlier, want Version }{
		{short, long, long}, {long, short, long}, {short, final, final}, {final, long, final}, {listed, final, final}, {other, long, other},
	} {
		if got := c.now.Merge(c.earlier); got != c.want {
			t.Errorf("%+v after %+v gave %+v", c.now, c.earlier, got)
		}
	}
	if got := long.Becomes(other); got != (Version{VersionID: 2, Size: 2, Appendable: true}) {
		t.Errorf("a move gave %+v", got)
	}
}
