package gcsclient

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strconv"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/compute/metadata"

	"github.com/cistern-fs/cistern/internal/bucket"
)

var (
	// oauthCode finds a standard error code, the only part of a token server's reply that is safe to show.
	oauthCode = regexp.MustCompile(`"error"\s*:\s*"((?:invalid|unauthorized|unsupported|access)_[a-z_]{1,20})"`)
	// statusInText matches the library's error for a failed token exchange or impersonation, which
	// has no type. A client of our own could see the status, but would turn off X.509 credentials.
	statusInText = regexp.MustCompile(`(?s)^credentials: status code (\d{3}): (.*)`)
)

// explain classifies a failed fetch. The libraries' own messages quote replies, so none is kept.
func (s tokenProvider) explain(err error) error {
	if known, ok := errors.AsType[*bucket.Error](err); ok {
		return known
	}
	status, body := tokenReply(err)
	if transientStatus(status) {
		return bucket.Errorf(bucket.ErrNotApplied, "no token from %s (HTTP %d)", s.name, status)
	}
	if status != 0 {
		detail := ""
		if code := oauthCode.FindStringSubmatch(body); code != nil {
			detail = ", " + code[1]
		}
		return bucket.Errorf(bucket.ErrPermission, "%s (HTTP %d%s); %s", s.noToken(), status, detail, s.advice)
	}
	reason := describeNetworkError(err)
	switch {
	case reason == "":
		return bucket.Errorf(bucket.ErrPermission, "%s (no usable reply); %s", s.noToken(), s.advice)
	case s.lastResort: // this may be no machine of Google's at all
		return bucket.Errorf(bucket.ErrNotApplied, "%s (%s); %s", s.noToken(), reason, s.advice)
	}
	return bucket.Errorf(bucket.ErrNotApplied, "%s (%s)", s.noToken(), reason)
}

func (s tokenProvider) noToken() string {
	if s.lastResort {
		return "found no Google credentials on this machine, and got no token from " + s.name
	}
	return "no token from " + s.name
}

// tokenReply returns the reply that err reports. The status is 0 if there was none.
func tokenReply(err error) (status int, body string) {
	if e, ok := errors.AsType[*auth.Error](err); ok && e.Response != nil {
		return e.Response.StatusCode, string(e.Body)
	}
	if e, ok := errors.AsType[*metadata.Error](err); ok {
		return e.Code, ""
	}
	for ; err != nil; err = errors.Unwrap(err) {
		if match := statusInText.FindStringSubmatch(err.Error()); match != nil {
			status, _ = strconv.Atoi(match[1])
			return status, match[2]
		}
	}
	return 0, ""
}

// describeNetworkError describes a failure of the network without quoting the server. It returns "" for any other error.
func describeNetworkError(err error) string {
	if e, ok := errors.AsType[*net.OpError](err); ok {
		return e.Error()
	}
	if e, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return e.Error()
	}
	request, ok := errors.AsType[*url.Error](err)
	if ok && request.Op != "parse" || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, io.ErrUnexpectedEOF) {
		return "no complete reply"
	}
	return ""
}

// outageTransport turns a reply with a transient status into an error that keeps the status.
type outageTransport struct{}

func (outageTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	res, err := http.DefaultTransport.RoundTrip(req)
	if err != nil || !transientStatus(res.StatusCode) {
		return res, err
	}
	discard(res)
	return nil, &auth.Error{Response: res}
}
