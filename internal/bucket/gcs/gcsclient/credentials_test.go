package gcsclient_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/observe/metrics"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

// secret is part of every token and every malformed key in these tests.
const secret = "SECRET"

// issuer is a token server that numbers its tokens.
type issuer struct {
	issued  atomic.Int32
	revoked atomic.Int32 // tokens up to this one are refused
	status  int          // if set, the answer to every request
}

func (i *issuer) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	if i.status != 0 {
		w.WriteHeader(i.status)
		_, _ = fmt.Fprintf(w, `{"error":"invalid_grant","error_description":"%s"}`, secret)
		return
	}
	_, _ = fmt.Fprintf(w, `{"access_token":"%s-%d","token_type":"Bearer","expires_in":3600}`, secret, i.issued.Add(1))
}

func (i *issuer) accepts(token string) bool {
	var n int32
	_, err := fmt.Sscanf(token, secret+"-%d", &n)
	return err == nil && n > i.revoked.Load()
}

var privateKey = sync.OnceValues(func() (*rsa.PrivateKey, error) { return rsa.GenerateKey(rand.Reader, 1024) })

func writeFile(t *testing.T, path string, data []byte) string {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o700))
	check(t, os.WriteFile(path, data, 0o600))
	return path
}

func keyFile(t *testing.T, key, tokenURL string) string {
	t.Helper()
	data, err := json.Marshal(map[string]string{
		"type": "service_account", "client_email": "test@example.invalid", "private_key": key, "token_uri": tokenURL,
	})
	check(t, err)
	return writeFile(t, filepath.Join(t.TempDir(), "key.json"), data)
}

func goodKeyFile(t *testing.T, tokens http.Handler) string {
	t.Helper()
	key, err := privateKey()
	check(t, err)
	encoded := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})
	return keyFile(t, string(encoded), serve(t, tokens.ServeHTTP))
}

// providers has each way to get a token, all leading to the given server.
var providers = map[string]func(*testing.T, http.Handler) gcsclient.Options{
	"key file": func(t *testing.T, tokens http.Handler) gcsclient.Options {
		return gcsclient.Options{KeyFile: goodKeyFile(t, tokens)}
	},
	"environment": func(t *testing.T, tokens http.Handler) gcsclient.Options { //nolint:unparam // the table fixes its signature
		t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", goodKeyFile(t, tokens))
		return gcsclient.Options{}
	},
	"metadata server": func(t *testing.T, tokens http.Handler) gcsclient.Options { //nolint:unparam // the table fixes its signature
		t.Setenv("GCE_METADATA_HOST", strings.TrimPrefix(serve(t, tokens.ServeHTTP), "http://"))
		return gcsclient.Options{}
	},
	"token URL": func(t *testing.T, tokens http.Handler) gcsclient.Options {
		return gcsclient.Options{TokenURL: serve(t, tokens.ServeHTTP) + "?key=" + secret, ReuseToken: true}
	},
	"token socket": func(t *testing.T, tokens http.Handler) gcsclient.Options {
		t.Chdir(t.TempDir()) // a socket's path must be short
		l, err := net.Listen("unix", "socket")
		check(t, err)
		mux := http.NewServeMux()
		mux.Handle("GET /v1/token", tokens)
		s := &httptest.Server{Listener: l, Config: &http.Server{Handler: mux}}
		s.Start()
		t.Cleanup(s.Close)
		return gcsclient.Options{TokenURL: "unix://socket#/v1/token", ReuseToken: true}
	},
}

// guarded returns a server whose object "f" needs one of the issuer's tokens, and a client of it.
func guarded(t *testing.T, tokens *issuer, o gcsclient.Options) (*gcssim.Server, gcs.API) {
	t.Helper()
	s := startServer(t)
	s.Bucket("data").PutSynthetic("f", 4*chunk)
	s.RequireToken(tokens.accepts)
	o.Endpoint = s.Endpoint
	return s, newClient(t, o).Bucket("data")
}

func wantAdvice(t *testing.T, err error, advice string) {
	t.Helper()
	wantErr(t, err, bucket.ErrPermission)
	if text := err.Error(); !strings.Contains(text, advice) || strings.Contains(text, secret) || strings.Contains(text, "\n") {
		t.Errorf("got %q, want one line with %q and no secret", text, advice)
	}
}

func TestTokenExpiresInMidRead(t *testing.T) {
	for name, options := range providers {
		t.Run(name, func(t *testing.T) {
			var (
				tokens issuer
				log    bytes.Buffer
			)
			s, b := guarded(t, &tokens, options(t, &tokens))
			traceLog := slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.Level(-8)}))
			b = gcs.Reliable(b, &request.Runner{Policy: request.Policy{MaxAttempts: 5, MaxSleep: time.Millisecond}, Metrics: metrics.New(), Log: traceLog})
			o, err := b.Stat(t.Context(), "f")
			check(t, err)
			s.SetFaults(once(gcssim.CutBody))
			body, err := b.Read(t.Context(), bucket.Range{Name: "f", VersionID: o.VersionID, Length: o.Size})
			check(t, err)
			tokens.revoked.Store(1)
			got, err := io.ReadAll(body)
			check(t, errors.Join(err, body.Close()))
			wantBytes(t, got, s.Bucket("data").Get("f").Bytes())
			if n := tokens.issued.Load(); n != 2 {
				t.Errorf("fetched %d tokens, want 2", n)
			}
			if text := log.String(); !strings.Contains(text, "401") || strings.Contains(text, secret) {
				t.Errorf("want the refusal but no token in the log:\n%s", text)
			}
		})
	}
}

func TestRefusedCredentialsAreNotRetried(t *testing.T) {
	for name, options := range providers {
		t.Run(name, func(t *testing.T) {
			tokens := &issuer{status: http.StatusBadRequest}
			_, b := guarded(t, tokens, options(t, tokens))
			for _, call := range calls(t.Context(), b) {
				wantAdvice(t, call(), "HTTP 400")
			}
		})
	}
}

func TestTokenServerOutageIsRetried(t *testing.T) {
	busy := &issuer{status: http.StatusServiceUnavailable}
	dead := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	for _, o := range []gcsclient.Options{providers["token URL"](t, busy), providers["token URL"](t, dead), providers["key file"](t, busy)} {
		_, b := guarded(t, busy, o)
		if _, err := b.Stat(t.Context(), "f"); !errors.Is(err, bucket.ErrUnavailable) || strings.Contains(err.Error(), secret) {
			t.Errorf("got %v", err)
		}
	}
}

func TestTokensThatNeverWorkArePermanent(t *testing.T) {
	var tokens issuer
	_, b := guarded(t, &tokens, providers["token URL"](t, &tokens))
	b = buckettest.Retrying(b, request.Policy{MaxAttempts: 10, MaxSleep: time.Millisecond})
	tokens.revoked.Store(100)
	_, err := b.Stat(t.Context(), "f")
	wantAdvice(t, err, "--token-url")
	for _, revoked := range []int32{0, 4} { // a good token wipes the record
		tokens.revoked.Store(revoked)
		_, err = b.Stat(t.Context(), "f")
		check(t, err)
	}
}

func TestTokenReuse(t *testing.T) {
	future, past := time.Now().Add(time.Hour).Format(time.RFC3339), time.Now().Add(-time.Second).Format(time.RFC3339)
	for _, c := range []struct {
		reuse  bool
		expiry string
		want   int32
	}{{true, future, 1}, {true, past, 3}, {false, future, 3}} {
		var tokens issuer
		url := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			_, _ = fmt.Fprintf(w, `{"access_token":"%s-%d","expiry":%q}`, secret, tokens.issued.Add(1), c.expiry)
		})
		_, b := guarded(t, &tokens, gcsclient.Options{TokenURL: url, ReuseToken: c.reuse})
		for range 3 {
			_, err := b.Stat(t.Context(), "f")
			check(t, err)
		}
		if got := tokens.issued.Load(); got != c.want {
			t.Errorf("%+v: fetched %d tokens", c, got)
		}
	}
}

func TestBadCredentialsNameTheCure(t *testing.T) {
	var tokens issuer
	dir, endpoint := t.TempDir(), startServer(t).Endpoint
	failure := func(o gcsclient.Options) error {
		o.Endpoint = endpoint
		c, err := gcsclient.NewClient(t.Context(), o)
		if err == nil {
			defer c.Close()
			_, err = c.Bucket("data").Layout(t.Context(), "")
		}
		return err
	}
	garbage := writeFile(t, filepath.Join(dir, "garbage"), []byte(`{"type":"`+secret+`"}`))
	wantAdvice(t, failure(gcsclient.Options{KeyFile: filepath.Join(dir, "absent")}), "no such file")
	wantAdvice(t, failure(gcsclient.Options{KeyFile: garbage}), "--key-file")
	wantAdvice(t, failure(gcsclient.Options{KeyFile: keyFile(t, secret, serve(t, tokens.ServeHTTP))}), "--key-file")
	wantAdvice(t, failure(gcsclient.Options{}), "--anonymous-access") // a machine with no service account

	t.Setenv("HOME", dir)
	writeFile(t, filepath.Join(dir, ".config/gcloud/application_default_credentials.json"), []byte(secret))
	wantAdvice(t, failure(gcsclient.Options{}), "gcloud auth application-default login")
	t.Setenv("GOOGLE_APPLICATION_CREDENTIALS", garbage)
	wantAdvice(t, failure(gcsclient.Options{}), "GOOGLE_APPLICATION_CREDENTIALS")

	_, b := guarded(t, &tokens, gcsclient.Options{Anonymous: true})
	_, err := b.Stat(t.Context(), "f")
	wantAdvice(t, err, "--anonymous-access")
}

func TestSilentMetadataServerMeansMissingCredentials(t *testing.T) {
	ctx, giveUp := context.WithCancel(t.Context())
	answer := make(chan struct{})
	o := providers["metadata server"](t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		giveUp()
		<-answer
		new(issuer).ServeHTTP(w, r)
	}))
	o.Endpoint = "http://127.0.0.1:1"
	client := newClient(t, o)
	err := client.CheckCredentials(ctx)
	close(answer)
	if !errors.Is(err, bucket.ErrUnavailable) || !strings.Contains(err.Error(), "no Google credentials") || !strings.Contains(err.Error(), "--key-file") {
		t.Errorf("got %v", err)
	}
	check(t, client.CheckCredentials(t.Context()))
	check(t, client.CredentialsFault())
}
