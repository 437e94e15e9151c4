// Package identity names whoever a mount's credentials stand for, so that the disk cache can keep their files apart.
package identity

import (
	"crypto/sha256"
	"encoding/hex"
	"os"
	"strings"

	"github.com/golang-jwt/jwt/v5"
)

// podTokenFile is where Kubernetes puts the token of a pod's service account.
const podTokenFile = "/var/run/secrets/kubernetes.io/serviceaccount/token"

// Name turns the description of a holder, which may include secrets, into a name that shows none.
func Name(holder string) string {
	sum := sha256.Sum256([]byte(holder))
	return hex.EncodeToString(sum[:16])
}

// PodAccount tells apart pods whose tokens come from the same address. It is "" outside Kubernetes.
func PodAccount() string {
	if os.Getenv("KUBERNETES_SERVICE_HOST") == "" {
		return ""
	}
	if account := SubjectIn(podTokenFile); account != "" {
		return account
	}
	pod, _ := os.Hostname()
	return pod
}

// SubjectIn returns the issuer and subject of the JWT in a file, or "".
func SubjectIn(path string) string {
	token, _ := os.ReadFile(path)
	var claims jwt.RegisteredClaims
	_, _, err := jwt.NewParser().ParseUnverified(strings.TrimSpace(string(token)), &claims)
	if err != nil {
		return ""
	}
	return claims.Issuer + "\x00" + claims.Subject
}
