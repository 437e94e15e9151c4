package gcsclient

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

func TestIdentityFollowsTheHolderAndNotTheToken(t *testing.T) {
	tokenFile := filepath.Join(t.TempDir(), "token")
	federated := func(subject string, expiry int) string {
		part := func(text string) string { return base64.RawURLEncoding.EncodeToString([]byte(text)) }
		token := part(`{"alg":"RS256"}`) + "." + part(fmt.Sprintf(`{"iss":"cluster","sub":%q,"aud":["pool"],"exp":%d}`, subject, expiry)) + "." + part("signature")
		if err := os.WriteFile(tokenFile, []byte(token+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		return holderOfFile(fmt.Appendf(nil, `{"type":"external_account","credential_source":{"file":%q}}`, tokenFile))
	}
	account := func(email string, key int) string {
		return holderOfFile(fmt.Appendf(nil, `{"type":"service_account","client_email":%q,"private_key":"%d"}`, email, key))
	}
	inPod := func(name string, _ int) string {
		t.Setenv("KUBERNETES_SERVICE_HOST", "")
		provider, _ := urlProvider("http://localhost/" + name)
		return provider.holder(t.Context())
	}
	for kind, holder := range map[string]func(string, int) string{"federated": federated, "key": account, "URL": inPod} {
		if first := holder("a", 1); first != holder("a", 2) || first == holder("b", 1) {
			t.Errorf("%s: the holders are %q, %q and %q", kind, first, holder("a", 2), holder("b", 1))
		}
	}
}
