package gcsclient

import (
	"context"
	"encoding/json"
	"os"
	"strings"

	"cloud.google.com/go/compute/metadata"

	"github.com/cistern-fs/cistern/internal/bucket/identity"
)

// Identity returns a name for whoever the client's tokens stand for, which a new token does not change.
// It holds no secret. Credentials that may differ in their rights get different names.
func (c *Client) Identity(ctx context.Context) string {
	holder := "anonymous"
	if tokens := c.transport.tokens; tokens != nil {
		holder = tokens.provider.holder(ctx)
	}
	return identity.Name(holder)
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
		return string(content) + identity.SubjectIn(file.Source.File) + identity.PodAccount()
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
	return os.Getenv("GCE_METADATA_HOST") + "\x00" + email + "\x00" + identity.PodAccount()
}
