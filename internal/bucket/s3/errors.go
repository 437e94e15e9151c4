package s3

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

// errNotImplemented comes with bucket.ErrInvalid, from a server that does not know a header.
var errNotImplemented = fmt.Errorf("%w", bucket.ErrInvalid)

// classByCode is for the errors whose status does not say enough.
var classByCode = map[string]error{
	"BadDigest": bucket.ErrChecksum, "XAmzContentChecksumMismatch": bucket.ErrChecksum,
	"SlowDown": bucket.ErrNotApplied, "RequestTimeout": bucket.ErrUnavailable, "IncompleteBody": bucket.ErrUnavailable, "InternalError": bucket.ErrUnavailable,
	"ConditionalRequestConflict": bucket.ErrUnavailable, "OperationAborted": bucket.ErrUnavailable,
	"ExpiredToken": bucket.ErrPermission, "InvalidToken": bucket.ErrPermission,
	"InvalidObjectState": bucket.ErrInvalid, // it is archived
	"InvalidPart":        bucket.ErrNotFound,
	// These two can also come late, in the body of a reply whose status was a success.
	"NoSuchUpload": bucket.ErrNotFound, "PreconditionFailed": bucket.ErrPrecondition,
}

func classByStatus(status int) error {
	switch status {
	case http.StatusTooManyRequests:
		return bucket.ErrNotApplied
	case http.StatusUnauthorized, http.StatusForbidden:
		return bucket.ErrPermission
	case http.StatusNotFound:
		return bucket.ErrNotFound
	case http.StatusPreconditionFailed:
		return bucket.ErrPrecondition
	case http.StatusNotImplemented:
		return errNotImplemented
	case http.StatusInsufficientStorage:
		return bucket.ErrInvalid
	}
	if status < http.StatusMultipleChoices || status == http.StatusRequestTimeout || status >= http.StatusInternalServerError { // a success whose body broke off
		return bucket.ErrUnavailable
	}
	return bucket.ErrInvalid
}

// failed classifies err, which may be nil, and says what was being done.
func (s *store) failed(ctx context.Context, verb, name string, err error) error {
	if err == nil {
		return nil
	}
	return s.describe(verb, name, s.classify(ctx, err))
}

func (s *store) describe(verb, name string, err error) error {
	return fmt.Errorf("%s %q: %w", verb, bucket.URL(s.name, name), err)
}

func (s *store) classify(ctx context.Context, err error) error {
	if own, ok := errors.AsType[*request.DataError](err); ok {
		return own
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if none, ok := errors.AsType[*credentialsError](err); ok {
		return bucket.Errorf(bucket.ErrNotApplied, "%v", none)
	}
	if reply, ok := errors.AsType[*smithyhttp.ResponseError](err); ok && reply.HTTPStatusCode() != 0 {
		return s.refusal(reply)
	}
	if cert, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return bucket.Errorf(bucket.ErrInvalid, "%v", cert)
	}
	if errors.Is(err, http.ErrSchemeMismatch) {
		return bucket.Errorf(bucket.ErrInvalid, "%v; write the endpoint with http://", http.ErrSchemeMismatch)
	}
	if sending, ok := errors.AsType[*url.Error](err); ok {
		err = sending.Err
	}
	return bucket.Errorf(bucket.ErrUnavailable, "%v: %v", bucket.ErrUnavailable, err)
}

func (s *store) refusal(reply *smithyhttp.ResponseError) error {
	status := reply.HTTPStatusCode()
	if region := reply.Response.Header.Get("X-Amz-Bucket-Region"); region != "" && region != awsmiddleware.GetRegion(reply.Response.Request.Context()) {
		s.regions.Store(s.name, region)
		return bucket.Errorf(bucket.ErrNotApplied, "the bucket is in the region %q", region)
	}
	class, text := classByStatus(status), http.StatusText(status)
	if said, ok := errors.AsType[smithy.APIError](reply); ok {
		class, text = cmp.Or(classByCode[said.ErrorCode()], class), cmp.Or(said.ErrorMessage(), said.ErrorCode())
	}
	return bucket.Errorf(class, "%v (HTTP %d: %s)", class, status, strings.Join(strings.Fields(text), " "))
}
