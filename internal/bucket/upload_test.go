package bucket

import "testing"

func TestPartsOfTheLargestObjectStayWithinTheLimitsOfStores(t *testing.T) {
	const start = 7
	count, next := 0, int64(start)
	for p := range Parts(start, start, MaxObjectBytes) {
		for found := range Parts(start, p.Offset+p.Length-1, p.Offset+p.Length) {
			if p.Index != count || p.Offset != next || p.Length > 5<<30 || found != p {
				t.Fatalf("part %d is %+v, and its last byte leads to %+v", count, p, found)
			}
		}
		count, next = count+1, next+p.Length
	}
	if count > 10_000 || next < MaxObjectBytes {
		t.Errorf("%d parts end at %d", count, next)
	}
}
