package checksum

import (
	"math/rand/v2"
	"testing"
)

func TestJoinEqualsChecksumOfTheWhole(t *testing.T) {
	data := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(data)
	for _, cut := range []int{0, 1, 4095, 1 << 20, len(data) - 1, len(data)} {
		if got, want := Join(Of(data[:cut]), Of(data[cut:]), int64(len(data)-cut)), Of(data); got != want {
			t.Errorf("cut at %d: %08x, want %08x", cut, got, want)
		}
	}
}

func TestKnownValue(t *testing.T) {
	if got := Extend(Of([]byte("1234")), []byte("56789")); got != 0xe3069283 {
		t.Errorf("got %08x", got)
	}
}
