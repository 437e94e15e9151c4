package bucket

import "testing"

func TestSizeNeverShrinksWithinAGeneration(t *testing.T) {
	short, long := Version{Generation: 1, Size: 1, Unfinalized: true}, Version{Generation: 1, Size: 2, Unfinalized: true}
	final, listed := Version{Generation: 1, Size: 2, CRC32C: 7, HasCRC32C: true}, Version{Generation: 1, Size: 2}
	other := Version{Generation: 2, Size: 1, Unfinalized: true}
	for _, c := range []struct{ now, earlier, want Version }{
		{short, long, long}, {long, short, long}, {short, final, final}, {final, long, final}, {listed, final, final}, {other, long, other},
	} {
		if got := c.now.Merge(c.earlier); got != c.want {
			t.Errorf("%+v after %+v gave %+v", c.now, c.earlier, got)
		}
	}
	if got := long.Becomes(other); got != (Version{Generation: 2, Size: 2, Unfinalized: true}) {
		t.Errorf("a move gave %+v", got)
	}
}
