package identity

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

var google = Services{STS: "https://sts", IAM: "https://iam", OAuth: "https://oauth", Audience: "cluster", Annotation: func(_ context.Context, _, account, _ string) (string, error) {
	return map[string]string{"bound": "robot/../x"}[account], nil
}}

const tokens = `{"pool": {"token": "secret-token"}}`

func secret(text string) map[string]string { return map[string]string{SecretKey: text} }

func TestEachIdentityHasItsOwnCredentialsAndTenant(t *testing.T) {
	tenants := map[string]bool{}
	for _, c := range []struct {
		pod  Pod
		want string
	}{
		{Pod{Namespace: "a", ServiceAccount: "b", Tokens: tokens}, `"audience":"cluster"`},
		{Pod{Namespace: "b", ServiceAccount: "a", Tokens: tokens}, `"token_url":"https://sts"`},
		{Pod{Namespace: "a", ServiceAccount: "b", Tokens: tokens, Provider: "https://other"}, `"identitynamespace:pool:https://other"`},
		{Pod{Namespace: "a", ServiceAccount: "b", Tokens: tokens, Provider: "//iam/provider"}, `"audience":"//iam/provider"`},
		{Pod{Namespace: "a", ServiceAccount: "bound", Tokens: tokens}, `https://iam/v1/projects/-/serviceAccounts/robot%2F..%2Fx:generateAccessToken`},
		{Pod{Secrets: secret("\ufeff" + `{"type": "service_account", "client_email": "e", "private_key": "k", "token_uri": "http://mine"}` + "\r\n")}, `"token_uri":"https://oauth"`},
		{Pod{Secrets: secret(`{"type": "service_account", "client_email": "e", "private_key": "forged", "universe_domain": "mine"}`)}, `"forged"`},
	} {
		dir := t.TempDir()
		tenant, err := google.Write(t.Context(), dir, c.pod)
		written, _ := os.ReadFile(KeyFile(dir))
		if err != nil || tenants[tenant] || !strings.Contains(string(written), c.want) || strings.Contains(string(written), "mine") {
			t.Errorf("%+v gave %v, the tenant %s and %s", c.pod, err, tenant, written)
		}
		tenants[tenant] = true
		again, _ := google.Write(t.Context(), t.TempDir(), c.pod)
		if again != tenant {
			t.Errorf("%+v is another tenant in its next pod", c.pod)
		}
	}
}

func TestWhatIsNoIdentity(t *testing.T) {
	for _, pod := range []Pod{
		{}, {Tokens: "secret-token"},
		{Tokens: tokens, Secrets: map[string]string{"misnamed": "secret-token"}},
		{Secrets: secret(`{"type": "external_account", "client_email": "e", "private_key": "k", "credential_source": {"file": "/etc/shadow"}}`)},
	} {
		dir := t.TempDir()
		_, err := google.Write(t.Context(), dir, pod)
		files, _ := os.ReadDir(dir)
		if err == nil || strings.Contains(err.Error(), "secret-token") || len(files) > 0 {
			t.Errorf("%+v gave %v and %v", pod, err, files)
		}
	}
}

func TestKeyMayBeRotatedButNotSwappedForAnotherAccounts(t *testing.T) {
	with := func(email, key string) Pod {
		return Pod{Secrets: secret(`{"type": "service_account", "client_email": "` + email + `", "private_key": "` + key + `"}`)}
	}
	dir := t.TempDir()
	_, err := google.Write(t.Context(), dir, with("a", "first"))
	rotated, swapped := google.Refresh(dir, with("a", "second")), google.Refresh(dir, with("b", "third"))
	written, _ := os.ReadFile(KeyFile(dir))
	if err != nil || rotated != nil || swapped == nil || !strings.Contains(string(written), "second") {
		t.Errorf("got %v, %v and %v, and %s", err, rotated, swapped, written)
	}
}

func TestMountGetsItsOwnCopyOfTheCertificates(t *testing.T) {
	inContainer, dir := filepath.Join(t.TempDir(), "ca"), t.TempDir()
	t.Setenv("AWS_CA_BUNDLE", inContainer)
	if err := os.WriteFile(inContainer, []byte("certificates"), 0o600); err != nil {
		t.Fatal(err)
	}
	environment, err := CopyAWSCertificates(dir)
	copied := strings.TrimPrefix(strings.Join(environment, " "), "AWS_CA_BUNDLE=")
	if got, _ := os.ReadFile(copied); err != nil || filepath.Dir(copied) != dir || string(got) != "certificates" {
		t.Errorf("got %q and %v, and the content %q", environment, err, got)
	}
}
