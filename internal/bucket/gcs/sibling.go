package gcs

import "context"

// Sibling is the way to another of Google's services with the credentials of a Client.
type Sibling struct {
	Address string // HOST:PORT, in the credentials' universe
	source  tokenSource
}

// NewSibling is for a service that is called seldom. Its tokens have their own scope, and are not kept.
func NewSibling(ctx context.Context, o Options, service, scope string) (*Sibling, error) {
	tokens, err := newTokenCache(o, scope)
	if err != nil {
		return nil, err
	}
	universe, err := universeOf(ctx, tokens)
	return &Sibling{Address: service + "." + universe + ":443", source: tokens.source}, err
}

// Authorization returns the value of that header.
func (s *Sibling) Authorization(ctx context.Context) (string, error) {
	token, err := s.source.fetch(ctx)
	if err != nil {
		return "", s.source.explain(err)
	}
	return authorization(token), nil
}
