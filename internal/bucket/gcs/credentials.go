package gcs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/auth/credentials"
	"cloud.google.com/go/compute/metadata"
	"cloud.google.com/go/storage"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	loginCure   = "run `gcloud auth application-default login`, pass --key-file, or pass --anonymous-access for a public bucket"
	keyFileCure = "give --key-file the JSON key of an active service account"

	maxTokenReply = 1 << 20
)

// tokenSource is somewhere to get a new token.
type tokenSource struct {
	name, cure string // for messages
	fetch      func(context.Context) (*auth.Token, error)
}

// credentialSource uses keyFile or, without one, application default credentials.
func credentialSource(keyFile string) (tokenSource, error) {
	s := tokenSource{name: "the application default credentials", cure: loginCure}
	load := defaultCredentials
	if keyFile != "" {
		s = tokenSource{name: "the key file " + keyFile, cure: keyFileCure}
		load = func() (*auth.Credentials, error) { return keyFileCredentials(keyFile) }
	}
	// Loading again for each token gets past the library's cache, and picks up a rotated key.
	s.fetch = func(ctx context.Context) (*auth.Token, error) {
		creds, err := load()
		if err != nil {
			return nil, err
		}
		return creds.Token(ctx)
	}
	_, err := load()
	return s, err
}

func detectOptions() *credentials.DetectOptions {
	return &credentials.DetectOptions{
		Scopes: []string{storage.ScopeFullControl}, // changing metadata needs no less
		Logger: slog.New(slog.DiscardHandler),      // its debug log holds tokens
	}
}

func defaultCredentials() (*auth.Credentials, error) {
	creds, err := credentials.DetectDefault(detectOptions())
	if err == nil {
		return creds, nil
	}
	if path := os.Getenv("GOOGLE_APPLICATION_CREDENTIALS"); path != "" {
		return nil, failf(bucket.ErrPermission, "GOOGLE_APPLICATION_CREDENTIALS names %s, which %s; correct it, or unset it and %s",
			path, fileFault(err), loginCure)
	}
	return nil, failf(bucket.ErrPermission, "found no usable Google credentials; %s", loginCure)
}

func keyFileCredentials(path string) (*auth.Credentials, error) {
	var (
		file  struct{ Type credentials.CredType }
		creds *auth.Credentials
	)
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &file)
	}
	if err == nil {
		creds, err = credentials.NewCredentialsFromJSON(file.Type, data, detectOptions())
	}
	if err != nil {
		return nil, failf(bucket.ErrPermission, "the key file %s %s; %s", path, fileFault(err), keyFileCure)
	}
	return creds, nil
}

// fileFault leaves out a parser's message, which may quote the file.
func fileFault(err error) string {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Sprintf("cannot be read (%v)", pathErr.Err)
	}
	return "is not a Google credentials file"
}

// urlSource gets tokens in OAuth 2 form from an HTTP server, perhaps on a Unix socket.
func urlSource(address string) (tokenSource, error) {
	s := tokenSource{name: "the token URL", cure: "check the server that --token-url names"}
	t := &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: idleTimeout}
	u, err := url.Parse(address)
	switch {
	case err == nil && u.Scheme == "unix" && u.Host+u.Path != "":
		t.Proxy = nil
		t.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", u.Host+u.Path)
		}
		address = "http://unix/" + strings.TrimPrefix(u.EscapedFragment(), "/")
		if u.RawQuery != "" {
			address += "?" + u.RawQuery
		}
	case err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https":
		return s, errors.New("the token URL is not valid; give --token-url one that starts with http://, https:// or unix://")
	}
	client := &http.Client{Transport: t}
	s.fetch = func(ctx context.Context) (*auth.Token, error) { return getToken(ctx, client, address) }
	return s, nil
}

func getToken(ctx context.Context, client *http.Client, address string) (*auth.Token, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, http.NoBody)
	if err != nil {
		return nil, err
	}
	res, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer discard(res)
	body, err := io.ReadAll(io.LimitReader(res.Body, maxTokenReply))
	if err != nil {
		return nil, &url.Error{Op: http.MethodGet, Err: err}
	}
	if res.StatusCode != http.StatusOK {
		return nil, &auth.Error{Response: res, Body: body}
	}
	var reply struct {
		AccessToken string    `json:"access_token"`
		TokenType   string    `json:"token_type"`
		Expiry      time.Time `json:"expiry"`
		ExpiresIn   int64     `json:"expires_in"`
	}
	if json.Unmarshal(body, &reply) != nil || reply.AccessToken == "" {
		return nil, errors.New("no access token in the reply")
	}
	if reply.Expiry.IsZero() && reply.ExpiresIn > 0 {
		reply.Expiry = time.Now().Add(time.Duration(reply.ExpiresIn) * time.Second)
	}
	return &auth.Token{Value: reply.AccessToken, Type: reply.TokenType, Expiry: reply.Expiry}, nil
}

// oauthCode finds a standard error code, the only part of a token server's reply that is safe to show.
var oauthCode = regexp.MustCompile(`"error"\s*:\s*"((?:invalid|unauthorized|unsupported|access)_[a-z_]{1,20})"`)

// explain classifies a failed fetch. The libraries' own messages quote replies, so none is kept.
func (s tokenSource) explain(err error) error {
	if known, ok := errors.AsType[*failure](err); ok {
		return known
	}
	status, detail := 0, ""
	if e, ok := errors.AsType[*auth.Error](err); ok && e.Response != nil {
		status = e.Response.StatusCode
		if code := oauthCode.FindSubmatch(e.Body); code != nil {
			detail = ", " + string(code[1])
		}
	} else if e, ok := errors.AsType[*metadata.Error](err); ok {
		status = e.Code
	}
	network, unreachable := errors.AsType[*url.Error](err)
	switch {
	case transientStatus(status):
		return failf(bucket.ErrUnavailable, "no token from %s (HTTP %d)", s.name, status)
	case status != 0:
		return failf(bucket.ErrPermission, "no token from %s (HTTP %d%s); %s", s.name, status, detail, s.cure)
	case unreachable:
		return failf(bucket.ErrUnavailable, "no token from %s (%v)", s.name, network.Err)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, io.ErrUnexpectedEOF):
		return failf(bucket.ErrUnavailable, "no token from %s (no complete reply)", s.name)
	}
	return failf(bucket.ErrPermission, "no usable token from %s; %s", s.name, s.cure)
}
