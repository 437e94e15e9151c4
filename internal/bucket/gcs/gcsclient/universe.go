package gcsclient

import (
	"context"
	"errors"
	"time"

	"github.com/googleapis/gax-go/v2"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// defaultUniverse is the domain of Google's public cloud. A sovereign cloud has its own.
	defaultUniverse = "googleapis.com"
	universePause   = 200 * time.Millisecond
)

func universeOf(ctx context.Context, tokens *tokenCache) (string, error) {
	if tokens == nil || tokens.provider.universe == nil {
		return defaultUniverse, nil
	}
	return tokens.provider.awaitUniverse(ctx)
}

// awaitUniverse waits out a metadata server that is slow to start, since a wrong guess would send
// the tokens to another cloud.
func (s tokenProvider) awaitUniverse(ctx context.Context) (string, error) {
	limited, cancel := context.WithTimeout(ctx, tokenTimeout)
	defer cancel()
	for limited.Err() == nil {
		universe, err := s.universe(limited)
		if err == nil {
			return universe, nil
		}
		if !errors.Is(s.explain(err), bucket.ErrUnavailable) {
			return defaultUniverse, nil // a stand-in for the metadata server may refuse what it does not know
		}
		_ = gax.Sleep(limited, universePause)
	}
	if ctx.Err() != nil {
		return "", ctx.Err()
	}
	return "", bucket.Errorf(bucket.ErrUnavailable, "found no Google credentials on this machine, and the metadata server does not answer; try again, or %s", s.advice)
}
