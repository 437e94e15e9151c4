package diskcache

import (
	"slices"
	"testing"
)

func TestIdentityOutlivesACacheThatIsClosedAtOnce(t *testing.T) {
	opts := Options{Dir: t.TempDir(), Limit: 1 << 20}
	var want []string
	for _, identity := range []string{"a", "b", "c", "d", "e", "f", "g", "h", "last"} {
		c, err := attach(opts)
		if err != nil {
			t.Fatal(err)
		}
		got := c.Identities()
		c.NoteIdentity(identity)
		c.Close()
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Fatalf("got %q, want %q", got, want)
		}
		want = append(want, identity)
	}
}
