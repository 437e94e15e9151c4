package gcsclient

import (
	"bytes"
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
	"strings"
	"time"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/auth/credentials"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/endpoint"
	"github.com/cistern-fs/cistern/internal/bucket/identity"
	"github.com/cistern-fs/cistern/internal/bucket/request"
)

const (
	loginAdvice   = "run `gcloud auth application-default login`, pass --key-file, or pass --anonymous-access for a public bucket"
	keyFileAdvice = "give --key-file the JSON key of an active service account"

	maxTokenReply = 1 << 20
)

// tokenProvider fetches new tokens.
type tokenProvider struct {
	name, advice string // for messages
	// lastResort marks the metadata server, which is asked because no credentials were found on the machine.
	lastResort bool
	fetch      func(context.Context) (*auth.Token, error)
	universe   func(context.Context) (string, error) // nil for a provider that names none
	holder     func(context.Context) string          // describes whose tokens they are, and may hold a secret
}

// credentialProvider uses keyFile or, without one, application default credentials.
func credentialProvider(keyFile, scope string) (tokenProvider, error) {
	s := tokenProvider{name: "the application default credentials", advice: loginAdvice}
	find := defaultCredentials
	if keyFile != "" {
		s = tokenProvider{name: "the key file " + keyFile, advice: keyFileAdvice}
		find = func(o *credentials.DetectOptions) (*auth.Credentials, error) { return keyFileCredentials(keyFile, o) }
	}
	// Loading again for each token gets past the library's cache, and picks up a rotated key.
	s.fetch = func(ctx context.Context) (*auth.Token, error) {
		creds, err := loadCredentials(find, scope)
		if err != nil {
			return nil, err
		}
		return creds.Token(ctx)
	}
	s.universe = func(ctx context.Context) (string, error) {
		creds, err := loadCredentials(find, scope)
		if err != nil {
			return "", err
		}
		return creds.UniverseDomain(ctx)
	}
	creds, err := loadCredentials(find, scope)
	s.holder = func(context.Context) string { return holderOfFile(creds.JSON()) }
	if err == nil && len(creds.JSON()) == 0 {
		s.name, s.lastResort, s.holder = "the metadata server", true, holderOfMachine
	}
	return s, err
}

func loadCredentials(find func(*credentials.DetectOptions) (*auth.Credentials, error), scope string) (*auth.Credentials, error) {
	creds, err := find(detectOptions(scope))
	if err != nil || !bytes.Contains(creds.JSON(), []byte(`"environment_id"`)) {
		return creds, err
	}
	// These are federated from AWS, and the library's errors drop the status of AWS's replies.
	options := detectOptions(scope)
	options.Client = &http.Client{Transport: outageTransport{}}
	return find(options)
}

func detectOptions(scope string) *credentials.DetectOptions {
	return &credentials.DetectOptions{
		Scopes: []string{scope},
		Logger: slog.New(slog.DiscardHandler), // its debug log holds tokens
	}
}

func defaultCredentials(options *credentials.DetectOptions) (*auth.Credentials, error) {
	creds, err := credentials.DetectDefault(options)
	if err == nil {
		return creds, nil
	}
	if path := os.Getenv("GOOGLE_APPLICATION_CREDENTIALS"); path != "" {
		return nil, bucket.Errorf(bucket.ErrPermission, "GOOGLE_APPLICATION_CREDENTIALS names %s, which %s; correct it, or unset it and %s",
			path, describeFileError(err), loginAdvice)
	}
	return nil, bucket.Errorf(bucket.ErrPermission, "found no usable Google credentials; %s", loginAdvice)
}

func keyFileCredentials(path string, options *credentials.DetectOptions) (*auth.Credentials, error) {
	var (
		file  struct{ Type credentials.CredType }
		creds *auth.Credentials
	)
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &file)
	}
	if err == nil {
		creds, err = credentials.NewCredentialsFromJSON(file.Type, data, options)
	}
	if err != nil {
		return nil, bucket.Errorf(bucket.ErrPermission, "the key file %s %s; %s", path, describeFileError(err), keyFileAdvice)
	}
	return creds, nil
}

// describeFileError leaves out a parser's message, which may quote the file.
func describeFileError(err error) string {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Sprintf("cannot be read (%v)", pathErr.Err)
	}
	return "is not a Google credentials file"
}

// urlProvider gets tokens in OAuth 2 form from an HTTP server, perhaps on a Unix socket.
func urlProvider(address string) (tokenProvider, error) {
	s := tokenProvider{name: "the token URL", advice: "check the server that --token-url names"}
	holder := address + "\x00" + identity.PodAccount()
	s.holder = func(context.Context) string { return holder }
	t := &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: request.IdleTimeout}
	u, err := url.Parse(address)
	_, webErr := endpoint.Parse(address, "")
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
	case webErr != nil:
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
