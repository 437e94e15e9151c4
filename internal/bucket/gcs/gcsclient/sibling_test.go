package gcsclient

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"cloud.google.com/go/auth"
)

func TestSiblingKeepsItsToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, err := NewSibling(t.Context(), Options{TokenURL: "http://127.0.0.1:1", ReuseToken: true}, "pubsub", "scope")
		if err != nil {
			t.Fatal(err)
		}
		var fetched int
		s.tokens.provider.fetch = func(context.Context) (*auth.Token, error) {
			fetched++
			return &auth.Token{Value: "token", Expiry: time.Now().Add(time.Hour)}, nil
		}
		callFor := func(span time.Duration, then func(), want int) {
			t.Helper()
			fetched = 0
			for start := time.Now(); time.Since(start) < span; time.Sleep(10 * time.Second) {
				header, err := s.Authorization(t.Context())
				if header != "Bearer token" {
					t.Fatalf("got %q, %v", header, err)
				}
				then()
			}
			if fetched != want {
				t.Errorf("fetched %d tokens in %v, want %d", fetched, span, want)
			}
		}
		callFor(90*time.Minute, func() {}, 2)
		callFor(5*time.Minute, s.Refused, 5)
	})
}
