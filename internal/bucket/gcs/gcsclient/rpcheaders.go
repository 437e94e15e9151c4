package gcsclient

import (
	"context"
	"errors"
	"io"
	"strings"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/storage/control/apiv2/controlpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

const routingHeader = "x-goog-request-params"

// headers does for gRPC calls what transport does for HTTP requests, with the same tokens.
type headers struct {
	*transport
	directPathOnly bool
}

// tokenKey carries a call's token to where gRPC asks for it. Fetched there, its failure would lose its class.
type tokenKey struct{}

// isLongRunning reports whether a method starts or polls a long-running operation.
func isLongRunning(method string) bool {
	return method == controlpb.StorageControl_RenameFolder_FullMethodName || method == longrunningpb.Operations_GetOperation_FullMethodName
}

func (h *headers) prepare(ctx context.Context, method, billingProject string) (context.Context, *token, error) {
	md, _ := metadata.FromOutgoingContext(ctx)
	md = metadata.Join(md)
	if billingProject != "" {
		md.Set("x-goog-user-project", billingProject)
	}
	if h.directPathOnly && strings.HasPrefix(method, storageproto.Service) {
		md.Set(routingHeader, strings.Join(append(md.Get(routingHeader), "force_direct_connectivity=ENFORCED"), "&"))
	}
	ctx = metadata.NewOutgoingContext(ctx, md)
	if h.tokens == nil {
		return ctx, nil, nil
	}
	t, err := h.tokens.get(ctx)
	return context.WithValue(ctx, tokenKey{}, t), t, err
}

// noteOutcome tells the cache whether the service accepted a token.
func (h *headers) noteOutcome(t *token, err error) error {
	switch {
	case t == nil:
	case hasCode(err, codes.Unauthenticated):
		return h.tokens.refused(t)
	case err == nil, errors.Is(err, io.EOF), hasCode(err, codes.NotFound):
		h.tokens.accepted()
	}
	return err
}

func (h *headers) unary(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	send := func(billingProject string) error {
		ctx, t, err := h.prepare(ctx, method, billingProject)
		if err != nil {
			return err
		}
		return h.noteOutcome(t, invoke(ctx, method, request, reply, conn, opts...))
	}
	// The service does not take a billing project for a long-running operation, so gcsfuse sends none.
	// If a bucket whose requester pays does refuse the call without one, nothing has been done yet.
	if h.billingProject != "" && isLongRunning(method) {
		err := send("")
		if !hasCode(err, codes.InvalidArgument) {
			return err
		}
	}
	return send(h.billingProject)
}

func (h *headers) stream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	ctx, t, err := h.prepare(ctx, method, h.billingProject)
	if err != nil {
		return nil, err
	}
	stream, err := open(ctx, desc, conn, method, opts...)
	if err != nil || t == nil {
		return stream, err
	}
	return &tokenStream{ClientStream: stream, headers: h, token: t}, nil
}

type tokenStream struct {
	grpc.ClientStream
	headers *headers
	token   *token
}

func (s *tokenStream) RecvMsg(m any) error {
	return s.headers.noteOutcome(s.token, s.ClientStream.RecvMsg(m))
}

func (h *headers) tokenFor(ctx context.Context) (*token, error) {
	if t, carried := ctx.Value(tokenKey{}).(*token); carried {
		return t, nil
	}
	return h.tokens.get(ctx)
}

// GetRequestMetadata implements credentials.PerRPCCredentials.
func (h *headers) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	t, err := h.tokenFor(ctx)
	if err != nil {
		return nil, err
	}
	return map[string]string{"authorization": t.header}, nil
}

// RequireTransportSecurity lets an http:// endpoint have tokens, as it does over HTTP.
func (*headers) RequireTransportSecurity() bool { return false }

// Token implements auth.TokenProvider.
func (h *headers) Token(ctx context.Context) (*auth.Token, error) {
	t, err := h.tokenFor(ctx)
	if err != nil {
		return nil, err
	}
	return t.value, nil
}

func (h *headers) credentials() *auth.Credentials {
	return auth.NewCredentials(&auth.CredentialsOptions{TokenProvider: h})
}
