package gcsclient

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"google.golang.org/api/googleapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

// maxDrain is the most that is read from an unwanted reply to keep its connection.
const maxDrain = 64 << 10

// errEmptyReply is for a success whose reply lacks the resource.
var errEmptyReply = bucket.Errorf(bucket.ErrUnavailable, "%v: the reply is empty", bucket.ErrUnavailable)

// classify turns any error from the libraries or the network into a *bucket.Error,
// unless the caller's data could not be read or its context has ended.
func classify(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if own, ok := errors.AsType[*request.DataError](err); ok {
		return own
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if known, ok := errors.AsType[*bucket.Error](err); ok {
		return known
	}
	if reply, ok := errors.AsType[*googleapi.Error](err); ok {
		return refusal(reply)
	}
	if reply, ok := errors.AsType[statusError](err); ok {
		return rpcRefusal(reply.GRPCStatus())
	}
	if cert, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return bucket.Errorf(bucket.ErrInvalid, "%v", cert)
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		err = request.Err // the URL may be an upload session
	}
	return bucket.Errorf(bucket.ErrUnavailable, "%v: %v", bucket.ErrUnavailable, err)
}

func transientStatus(status int) bool {
	return status == http.StatusRequestTimeout || status == http.StatusTooManyRequests ||
		status >= http.StatusInternalServerError && status != http.StatusNotImplemented
}

func refusal(reply *googleapi.Error) error {
	class, text := bucket.ErrInvalid, message(reply)
	switch status := reply.Code; {
	case status == http.StatusTooManyRequests:
		class = bucket.ErrNotApplied
	case transientStatus(status), status == http.StatusConflict: // on an object, a race with another change
		class = bucket.ErrUnavailable
	case status == http.StatusUnauthorized: // the transport deals with it if there was a token
		return bucket.Errorf(bucket.ErrPermission, "the bucket is not public (HTTP 401); drop --anonymous-access")
	case status == http.StatusForbidden:
		class = bucket.ErrPermission
	case status == http.StatusNotFound, status == http.StatusGone:
		class = bucket.ErrNotFound
	case status == http.StatusPreconditionFailed:
		class = bucket.ErrPrecondition
	case strings.Contains(strings.ToLower(text), "match calculated crc32c"): // it has no code of its own
		class = bucket.ErrChecksum
	}
	return bucket.Errorf(class, "%v (HTTP %d: %s)", class, reply.Code, text)
}

// secrets matches what a server or proxy may echo from a request.
var secrets = regexp.MustCompile(`(?i)(upload_id=|bearer )[^\s&"']+`)

// message finds the service's explanation in a JSON or XML reply.
func message(reply *googleapi.Error) string {
	var body struct{ Message, Details string }
	if reply.Message == "" {
		_ = xml.Unmarshal([]byte(reply.Body), &body)
	}
	text := cmp.Or(reply.Message, body.Details, body.Message, http.StatusText(reply.Code))
	return sanitized(text)
}

func sanitized(text string) string {
	return secrets.ReplaceAllString(strings.Join(strings.Fields(text), " "), "${1}…")
}

// hasStatus reports whether err is an unclassified reply with that status.
func hasStatus(err error, status int) bool {
	reply, ok := errors.AsType[*googleapi.Error](err)
	return ok && reply.Code == status
}

// failed classifies err, which may be nil, and says what was being done.
func (b *bucketInfo) failed(ctx context.Context, verb, name string, err error) error {
	if err == nil {
		return nil
	}
	return b.describe(verb, name, classify(ctx, err))
}

func (b *bucketInfo) describe(verb, name string, err error) error {
	return fmt.Errorf("%s %q: %w", verb, bucket.URL(b.name, name), err)
}

func discard(res *http.Response) {
	_, _ = io.CopyN(io.Discard, res.Body, maxDrain)
	_ = res.Body.Close()
}

// statusError is the failure of a gRPC call, however the libraries have wrapped it.
type statusError interface {
	error
	GRPCStatus() *status.Status
}

func rpcRefusal(reply *status.Status) error {
	code, text := reply.Code(), sanitized(reply.Message())
	class, lower := classOf(code), strings.ToLower(text)
	switch {
	case code == codes.Unauthenticated: // the channel deals with it if there was a token
		return bucket.Errorf(bucket.ErrPermission, "the bucket is not public (gRPC %v); drop --anonymous-access", code)
	case code == codes.Unavailable && strings.Contains(text, "tls: failed to verify certificate"):
		class = bucket.ErrInvalid
	case code != codes.InvalidArgument && code != codes.FailedPrecondition:
	case strings.Contains(lower, "crc32c"), strings.Contains(lower, "checksum"): // it has no code of its own
		class = bucket.ErrChecksum
	}
	return bucket.Errorf(class, "%v (gRPC %v: %s)", class, code, text)
}

func classOf(code codes.Code) error {
	switch code {
	case codes.NotFound:
		return bucket.ErrNotFound
	case codes.AlreadyExists:
		return bucket.ErrExists
	case codes.PermissionDenied:
		return bucket.ErrPermission
	case codes.FailedPrecondition:
		return bucket.ErrPrecondition
	case codes.DataLoss:
		return bucket.ErrChecksum
	case codes.ResourceExhausted:
		return bucket.ErrNotApplied
	case codes.Aborted, codes.Canceled, codes.DeadlineExceeded, codes.Internal, codes.Unavailable, codes.Unknown:
		return bucket.ErrUnavailable
	default:
		return bucket.ErrInvalid
	}
}

// hasCode reports whether err is an unclassified reply with that code.
func hasCode(err error, code codes.Code) bool {
	reply, ok := errors.AsType[statusError](err)
	return ok && reply.GRPCStatus().Code() == code
}
