package gcsclient

import (
	"errors"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/bucket"
)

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
		return failf(bucket.ErrPermission, "the bucket is not public (gRPC %v); drop --anonymous-access", code)
	case code == codes.Unavailable && strings.Contains(text, "tls: failed to verify certificate"):
		class = bucket.ErrInvalid
	case code != codes.InvalidArgument && code != codes.FailedPrecondition:
	case strings.Contains(lower, "crc32c"), strings.Contains(lower, "checksum"): // it has no code of its own
		class = bucket.ErrChecksum
	}
	return failf(class, "%v (gRPC %v: %s)", class, code, text)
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
