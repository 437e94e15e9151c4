package gcsclient

import (
	"context"
	"time"
)

// minTokenUse keeps a service that refuses every token from using up the quota of their issuer.
const minTokenUse = time.Minute

// Sibling is the way to another of Google's services with the credentials of a Client.
type Sibling struct {
	Address string // HOST:PORT, in the credentials' universe
	tokens  *tokenCache
}

// NewSibling keeps tokens of its own, which have the given scope.
func NewSibling(ctx context.Context, o Options, service, scope string) (*Sibling, error) {
	tokens, err := newTokenCache(o, scope)
	if err != nil {
		return nil, err
	}
	universe, err := universeOf(ctx, tokens)
	return &Sibling{Address: service + "." + universe + ":443", tokens: tokens}, err
}

// Authorization returns the value of that header.
func (s *Sibling) Authorization(ctx context.Context) (string, error) {
	token, err := s.tokens.get(ctx)
	if err != nil {
		return "", err
	}
	return token.header, nil
}

// Refused says that the service has not accepted the token.
func (s *Sibling) Refused() {
	if t := s.tokens.current.Load(); t != nil && time.Since(t.fetchedAt) >= minTokenUse {
		s.tokens.current.CompareAndSwap(t, nil)
	}
}
