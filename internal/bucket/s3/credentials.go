package s3

import (
	"context"
	"os"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/identity"
)

// credentialsError hides its cause, which may be another service's reply, and must not be taken for the bucket's.
type credentialsError struct{ text string }

func (e *credentialsError) Error() string { return "no credentials for S3: " + e.text }

type ownErrors struct{ provider aws.CredentialsProvider }

func (o ownErrors) Retrieve(ctx context.Context) (aws.Credentials, error) {
	credentials, err := o.provider.Retrieve(ctx)
	if err != nil {
		return credentials, &credentialsError{err.Error()}
	}
	return credentials, nil
}

func (c *Client) checkCredentials(ctx context.Context, timeout time.Duration) error {
	if c.credentials == nil {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := c.credentials.Retrieve(limited)
	if err == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	return bucket.Errorf(bucket.ErrPermission, "%v", err)
}

// Identity returns a name for whoever the credentials stand for. Temporary keys that the client renews are
// named by where they come from, so that cached files outlast them.
func (c *Client) Identity(ctx context.Context) string {
	if c.credentials == nil {
		return identity.Name("anonymous")
	}
	credentials, err := c.credentials.Retrieve(ctx)
	switch {
	case err != nil:
		return identity.Name(bucket.NewID())
	case !credentials.CanExpire:
		return identity.Name("s3\x00" + credentials.AccessKeyID)
	}
	origin := []string{"s3", credentials.Source, credentials.AccountID, c.opts.Profile, identity.PodAccount()}
	for _, variable := range []string{
		"HOME", "AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_ACCESS_KEY_ID", "AWS_ROLE_ARN",
		"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_EC2_METADATA_SERVICE_ENDPOINT",
	} {
		origin = append(origin, os.Getenv(variable))
	}
	for _, variable := range []string{"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"} {
		origin = append(origin, identity.SubjectIn(os.Getenv(variable)))
	}
	return identity.Name(strings.Join(origin, "\x00"))
}
