package gcsclient

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"os"
	"strings"

	"cloud.google.com/go/compute/metadata"
	"github.com/golang-jwt/jwt/v5"
)

// podTokenFile is where Kubernetes puts the token of a pod's service account.
const podTokenFile = "/var/run/secrets/kubernetes.io/serviceaccount/token"

// Identity returns a name for whoever the client's tokens stand for, which a new token does not change.
// It holds no secret. Credentials that may differ in their rights get different names.
func (c *Client) Identity(ctx context.Context) string {
	holder := "anonymous"
	if tokens := c.transport.tokens; tokens != nil {
		holder = tokens.provider.holder(ctx)
	}
	sum := sha256.Sum256([]byte(holder))
	return hex.EncodeToString(sum[:16])
}

// holderOfFile describes the holder of a credentials file.
func holderOfFile(content []byte) string {
	var file struct {
		Type   string
		Email  string                `json:"client_email"`
		Source struct{ File string } `json:"credential_source"`
	}
	_ = json.Unmarshal(content, &file) // the library has accepted it
	switch {
	case file.Type == "service_account":
		return file.Email
	case strings.HasPrefix(file.Type, "external_account"): // many holders have the same file
		return string(content) + subjectIn(file.Source.File) + podAccount()
	}
	return string(content)
}

// holderOfMachine asks the metadata server. On GKE that names only the pool for a pod that has no Google account.
func holderOfMachine(ctx context.Context) string {
	ctx, cancel := context.WithTimeout(ctx, tokenTimeout)
	defer cancel()
	email, _ := metadata.EmailWithContext(ctx, "default")
	if strings.Contains(email, "@") {
		return email
	}
	return os.Getenv("GCE_METADATA_HOST") + "\x00" + email + "\x00" + podAccount()
}

// podAccount tells apart pods whose tokens come from the same address. It is "" outside Kubernetes.
func podAccount() string {
	if os.Getenv("KUBERNETES_SERVICE_HOST") == "" {
		return ""
	}
	if account := subjectIn(podTokenFile); account != "" {
		return account
	}
	pod, _ := os.Hostname()
	return pod
}

// subjectIn returns the issuer and subject of the JWT in a file, or "".
func subjectIn(path string) string {
	token, _ := os.ReadFile(path)
	var claims jwt.RegisteredClaims
	_, _, err := jwt.NewParser().ParseUnverified(strings.TrimSpace(string(token)), &claims)
	if err != nil {
		return ""
	}
	return claims.Issuer + "\x00" + claims.Subject
}
