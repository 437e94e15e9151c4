package gcsclient_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs/gcsclient"
)

// federations has a credentials file for each step of each flow. In it, FAILING stands for the URL of
// the step under test, WORKING for that of a token server, and SUBJECT for the path of a subject token.
var federations = map[string]string{
	"token exchange": `{` + externalAccount + `, "token_url": "FAILING", "credential_source": {"file": "SUBJECT"}}`,
	"subject URL":    `{` + externalAccount + `, "token_url": "WORKING", "credential_source": {"url": "FAILING"}}`,
	"AWS metadata": `{` + externalAccount + `, "token_url": "WORKING", "credential_source":
		{"environment_id": "aws1", "region_url": "FAILING", "url": "FAILING", "regional_cred_verification_url": "WORKING"}}`,
	"federated impersonation": `{` + externalAccount + `, "token_url": "WORKING", "credential_source": {"file": "SUBJECT"},
		"service_account_impersonation_url": "FAILING"}`,
	"federated user":        federatedUser("FAILING"),
	"impersonation":         impersonation("FAILING", federatedUser("WORKING")),
	"source to impersonate": impersonation("WORKING", federatedUser("FAILING")),
}

const externalAccount = `"type": "external_account", "audience": "test", "subject_token_type": "urn:ietf:params:oauth:token-type:jwt"`

func federatedUser(tokenURL string) string {
	return fmt.Sprintf(`{"type": "external_account_authorized_user", "client_id": "test", "client_secret": %q, "refresh_token": %[1]q, "token_url": %q}`,
		secret, tokenURL)
}

func impersonation(url, source string) string {
	return fmt.Sprintf(`{"type": "impersonated_service_account", "service_account_impersonation_url": %q, "source_credentials": %s}`, url, source)
}

// federatedStat returns the error of a call whose credentials file has a failing step.
func federatedStat(t *testing.T, file string, failing http.HandlerFunc) error {
	t.Helper()
	for _, name := range []string{"AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"} {
		t.Setenv(name, "") // the library prefers them to the file's URLs
	}
	var tokens issuer
	dir := t.TempDir()
	file = strings.NewReplacer("FAILING", serve(t, failing), "WORKING", serve(t, tokens.ServeHTTP),
		"SUBJECT", writeFile(t, filepath.Join(dir, "subject"), []byte(secret))).Replace(file)
	_, b := guarded(t, &tokens, gcsclient.Options{KeyFile: writeFile(t, filepath.Join(dir, "key.json"), []byte(file))})
	_, err := b.Stat(t.Context(), "f")
	return err
}

// rawReply answers with text, and drops the connection.
func rawReply(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		conn, _, err := http.NewResponseController(w).Hijack()
		if err == nil {
			_, _ = io.WriteString(conn, text)
			_ = conn.Close()
		}
	}
}

func TestFederationOutagesAreRetried(t *testing.T) {
	for name, file := range federations {
		for outage, reply := range map[string]http.HandlerFunc{
			"503":      (&issuer{status: http.StatusServiceUnavailable}).ServeHTTP,
			"429":      (&issuer{status: http.StatusTooManyRequests}).ServeHTTP,
			"no reply": rawReply(""),
			"not HTTP": rawReply(secret + "\r\n\r\n"),
			"cut body": rawReply("HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n" + secret),
		} {
			if err := federatedStat(t, file, reply); !errors.Is(err, bucket.ErrNotApplied) || strings.Contains(err.Error(), secret) {
				t.Errorf("%s, %s: got %v", name, outage, err)
			}
		}
	}
}

func TestFederationRefusalsAreNotRetried(t *testing.T) {
	refuse := (&issuer{status: http.StatusBadRequest}).ServeHTTP
	for name, file := range federations {
		t.Run(name, func(t *testing.T) { wantAdvice(t, federatedStat(t, file, refuse), "--key-file") })
	}
	wantAdvice(t, federatedStat(t, federations["token exchange"], refuse), "HTTP 400, invalid_grant")
}

// The clients below send no request to Cloud Storage.

func wantEndpoint(t *testing.T, o gcsclient.Options, origin string) {
	t.Helper()
	if got := newClient(t, o).Endpoint(); got != origin+"/storage/v1/" {
		t.Errorf("got the endpoint %s, want one at %s", got, origin)
	}
}

func TestEndpointIsInTheUniverseOfAKeyFile(t *testing.T) {
	path := goodKeyFile(t, new(issuer))
	wantEndpoint(t, gcsclient.Options{KeyFile: path}, "https://storage.googleapis.com")
	key, err := os.ReadFile(path)
	check(t, err)
	writeFile(t, path, append([]byte(`{"universe_domain": "cloud.invalid",`), key[1:]...))
	wantEndpoint(t, gcsclient.Options{KeyFile: path}, "https://storage.cloud.invalid")
	wantEndpoint(t, gcsclient.Options{KeyFile: path, Endpoint: "http://127.0.0.1"}, "http://127.0.0.1")
}

func TestEndpointIsInTheUniverseOfTheMachine(t *testing.T) {
	var requests atomic.Int32
	o := providers["metadata server"](t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) == 1 {
			<-r.Context().Done() // it has yet to start
			return
		}
		_, _ = io.WriteString(w, "cloud.invalid")
	}))
	wantEndpoint(t, gcsclient.Options{Anonymous: true}, "https://storage.googleapis.com")
	wantEndpoint(t, gcsclient.Options{TokenURL: "http://127.0.0.1"}, "https://storage.googleapis.com")
	wantEndpoint(t, gcsclient.Options{Endpoint: "http://127.0.0.1"}, "http://127.0.0.1")
	if n := requests.Load(); n != 0 {
		t.Fatalf("the metadata server got %d needless requests", n)
	}
	wantEndpoint(t, o, "https://storage.cloud.invalid")
	for _, status := range []int{http.StatusNotFound, http.StatusForbidden} {
		wantEndpoint(t, providers["metadata server"](t, &issuer{status: status}), "https://storage.googleapis.com")
	}
}
