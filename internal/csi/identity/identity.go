// Package identity writes the credentials with which a volume's mount acts as its pod.
//
// The mount exchanges them for tokens by itself, so it needs no plugin to be running.
package identity

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
)

// SecretKey is the entry of a Secret that holds a service account's key.
const SecretKey = "key.json"

// Services is where Google takes credentials. Only the driver's operator can change it.
type Services struct {
	STS, IAM, OAuth string // URLs
	// Audience names the cluster's workload identity provider to STS.
	Audience string
	// Annotation returns one of a Kubernetes service account's annotations, or "".
	Annotation func(ctx context.Context, namespace, serviceAccount, key string) (string, error)
}

// Pod is what kubelet has sent for one volume.
type Pod struct {
	Namespace, ServiceAccount string
	Tokens                    string // JSON, by audience
	Secrets                   map[string]string
	Pool, Provider, Role      string // from the volume's attributes
}

// KeyFile returns where the credentials in dir are.
func KeyFile(dir string) string { return filepath.Join(dir, "key.json") }

func tokenFile(dir string) string { return filepath.Join(dir, "token") }

// Write puts a pod's credentials in dir, and returns a name that is the same for the same identity and for no other.
func (s *Services) Write(ctx context.Context, dir string, pod Pod) (tenant string, err error) {
	if len(pod.Secrets) > 0 {
		return s.writeKey(dir, pod.Secrets)
	}
	tokenAudience, err := writeToken(dir, pod.Tokens)
	if err != nil {
		return "", err
	}
	account := externalAccount{Type: "external_account", SubjectTokenType: "urn:ietf:params:oauth:token-type:jwt", TokenURL: s.STS}
	account.Source.File = tokenFile(dir)
	account.Audience, err = s.audience(pod, tokenAudience)
	if err != nil {
		return "", err
	}
	email, err := s.Annotation(ctx, pod.Namespace, pod.ServiceAccount, bindingAnnotation)
	if err != nil {
		return "", err
	}
	if email != "" {
		account.ImpersonationURL = s.IAM + "/v1/projects/-/serviceAccounts/" + url.PathEscape(email) + ":generateAccessToken"
	}
	return digest("service account", pod.Namespace, pod.ServiceAccount, account.Audience, email), writeJSON(KeyFile(dir), account)
}

// Refresh replaces the token or the key that Write has put in dir. A volume keeps its identity, since its cached files are that one's.
func (s *Services) Refresh(dir string, pod Pod) error {
	if len(pod.Secrets) == 0 {
		_, err := writeToken(dir, pod.Tokens)
		return err
	}
	text, err := os.ReadFile(KeyFile(dir))
	if err != nil {
		return err
	}
	old, oldErr := parseKey(string(text))
	key, err := parseKey(pod.Secrets[SecretKey])
	if oldErr != nil || err != nil || key.ClientEmail != old.ClientEmail {
		return errors.New("the Secret no longer holds a key of the same service account; make the pod again")
	}
	_, err = s.writeKey(dir, pod.Secrets)
	return err
}

type externalAccount struct {
	Type             string `json:"type"`
	Audience         string `json:"audience"`
	SubjectTokenType string `json:"subject_token_type"`
	TokenURL         string `json:"token_url"`
	ImpersonationURL string `json:"service_account_impersonation_url,omitempty"`
	Source           struct {
		File string `json:"file"`
	} `json:"credential_source"`
}

func (s *Services) audience(pod Pod, tokenAudience string) (string, error) {
	pool := pod.Pool
	if pool == "" {
		pool = tokenAudience
	}
	switch {
	case strings.HasPrefix(pod.Provider, "//"): // a provider outside GKE is its own audience
		return pod.Provider, nil
	case pod.Provider != "":
		return "identitynamespace:" + pool + ":" + pod.Provider, nil
	case s.Audience == "":
		return "", errors.New("the driver has no --sts-audience; give it one, or give the volume a nodePublishSecretRef")
	}
	return s.Audience, nil
}

func parseTokens(tokens string) (byAudience map[string]struct{ Token string }) {
	_ = json.Unmarshal([]byte(tokens), &byAudience)
	return byAudience
}

// writeToken's errors do not quote tokens.
func writeToken(dir, tokens string) (audience string, err error) {
	byAudience := parseTokens(tokens)
	delete(byAudience, AWSAudience)
	audiences := slices.Collect(maps.Keys(byAudience))
	if len(audiences) != 1 || byAudience[audiences[0]].Token == "" {
		return "", errors.New("the volume has no identity; give the CSIDriver one entry in tokenRequests, or the volume a nodePublishSecretRef or the mount option anonymous-access")
	}
	return audiences[0], renameio.WriteFile(tokenFile(dir), []byte(byAudience[audiences[0]].Token), 0o600)
}

// serviceAccountKey leaves out the fields, and the other types of credentials, that can name a file, a program or a URL.
type serviceAccountKey struct {
	Type         string `json:"type"`
	ClientEmail  string `json:"client_email"`
	PrivateKeyID string `json:"private_key_id"`
	PrivateKey   string `json:"private_key"`
	TokenURI     string `json:"token_uri"`
}

func parseKey(text string) (key serviceAccountKey, err error) {
	err = json.Unmarshal([]byte(strings.TrimPrefix(text, "\ufeff")), &key)
	if err != nil || key.Type != "service_account" || key.ClientEmail == "" || key.PrivateKey == "" {
		return key, fmt.Errorf("the volume's Secret must hold the JSON key of a service account, as %s", SecretKey)
	}
	return key, nil
}

func (s *Services) writeKey(dir string, secrets map[string]string) (tenant string, err error) {
	key, err := parseKey(secrets[SecretKey])
	if err != nil {
		return "", err
	}
	key.TokenURI = s.OAuth
	return digest("key", key.ClientEmail, key.PrivateKey), writeJSON(KeyFile(dir), key)
}

func writeJSON[T externalAccount | serviceAccountKey](path string, credentials T) error {
	text, err := json.Marshal(credentials)
	if err != nil {
		return err
	}
	return renameio.WriteFile(path, text, 0o600)
}

func digest(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return hex.EncodeToString(sum[:])
}
