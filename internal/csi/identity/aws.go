package identity

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
)

const (
	// AWSAudience is that of the token which AWS takes, among the CSIDriver's tokenRequests.
	AWSAudience = "sts.amazonaws.com"
	// RoleAnnotation binds a Kubernetes service account to a role of AWS.
	RoleAnnotation = "eks.amazonaws.com/role-arn"

	keyID, keySecret, keyToken = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
)

// WithoutAWSCredentials returns the driver's environment, less whatever could lead a mount to the node's credentials for S3.
// The operator's choice of endpoints and region stays.
func WithoutAWSCredentials(environment []string) []string {
	kept := slices.DeleteFunc(slices.Clone(environment), func(setting string) bool {
		name, _, _ := strings.Cut(setting, "=")
		return strings.HasPrefix(name, "AWS_") && !strings.HasPrefix(name, "AWS_ENDPOINT_URL") &&
			!slices.Contains([]string{"AWS_REGION", "AWS_DEFAULT_REGION", "AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT"}, name)
	})
	return append(kept, "AWS_EC2_METADATA_DISABLED=true", "AWS_CONFIG_FILE="+os.DevNull, "AWS_SHARED_CREDENTIALS_FILE="+os.DevNull)
}

// CopyAWSCertificates puts the driver's AWS_CA_BUNDLE in dir, since a mount that has left the container cannot see the container's files.
func CopyAWSCertificates(dir string) (environment []string, err error) {
	const variable = "AWS_CA_BUNDLE"
	if os.Getenv(variable) == "" {
		return nil, nil
	}
	bundle, err := os.ReadFile(os.Getenv(variable))
	if err != nil {
		return nil, fmt.Errorf("the driver's %s: %w", variable, err)
	}
	copied := filepath.Join(dir, "ca-bundle.pem")
	return []string{variable + "=" + copied}, renameio.WriteFile(copied, bundle, 0o600)
}

// WriteAWS is Write for a volume on S3. The mount finds the credentials through the environment that it returns.
func (s *Services) WriteAWS(ctx context.Context, dir string, pod Pod) (tenant string, environment []string, err error) {
	if len(pod.Secrets) > 0 {
		id, secret, token := strings.TrimSpace(pod.Secrets[keyID]), strings.TrimSpace(pod.Secrets[keySecret]), strings.TrimSpace(pod.Secrets[keyToken])
		if id == "" || secret == "" {
			return "", nil, fmt.Errorf("the volume's Secret must hold %s and %s", keyID, keySecret)
		}
		return digest("aws key", id, secret, token), []string{keyID + "=" + id, keySecret + "=" + secret, keyToken + "=" + token}, nil
	}
	err = RefreshAWS(dir, pod)
	role := pod.Role
	if err == nil && role == "" {
		role, err = s.Annotation(ctx, pod.Namespace, pod.ServiceAccount, RoleAnnotation)
	}
	if err == nil && role == "" {
		err = fmt.Errorf("the volume has no identity; annotate the service account %s with %s, or give the volume the attribute roleARN or a nodePublishSecretRef", pod.ServiceAccount, RoleAnnotation)
	}
	return digest("aws role", pod.Namespace, pod.ServiceAccount, role), []string{"AWS_ROLE_ARN=" + role, "AWS_WEB_IDENTITY_TOKEN_FILE=" + tokenFile(dir)}, err
}

// RefreshAWS replaces the token that WriteAWS has put in dir. A mount keeps the keys that it has started with.
func RefreshAWS(dir string, pod Pod) error {
	if len(pod.Secrets) > 0 {
		return nil
	}
	token := parseTokens(pod.Tokens)[AWSAudience].Token
	if token == "" {
		return fmt.Errorf("the volume has no identity; add the audience %s to the CSIDriver's tokenRequests, or give the volume a nodePublishSecretRef or the mount option anonymous-access", AWSAudience)
	}
	return renameio.WriteFile(tokenFile(dir), []byte(token), 0o600)
}
