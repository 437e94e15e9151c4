package identity

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"time"
)

const (
	bindingAnnotation = "iam.gke.io/gcp-service-account"
	apiTimeout        = 10 * time.Second
)

// APIServer is the cluster's, as a pod reaches it.
type APIServer struct {
	Address string // HOST:PORT; "" outside a cluster
	Dir     string // with the driver's token and ca.crt
}

// Annotation reads one of a service account's annotations.
func (a APIServer) Annotation(ctx context.Context, namespace, serviceAccount, key string) (string, error) {
	if a.Address == "" {
		return "", nil
	}
	annotations, err := a.annotations(ctx, "/api/v1/namespaces/"+url.PathEscape(namespace)+"/serviceaccounts/"+url.PathEscape(serviceAccount))
	if err != nil {
		return "", fmt.Errorf("cannot read the service account %s/%s: %w", namespace, serviceAccount, err)
	}
	return annotations[key], nil
}

func (a APIServer) annotations(ctx context.Context, path string) (map[string]string, error) {
	token, err := os.ReadFile(filepath.Join(a.Dir, "token")) // kubelet replaces it now and then
	if err != nil {
		return nil, err
	}
	authority, err := os.ReadFile(filepath.Join(a.Dir, "ca.crt"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+a.Address+path, http.NoBody)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+string(token))
	client := http.Client{Timeout: apiTimeout, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}}
	res, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer res.Body.Close()
	if res.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the API server answered %s", res.Status)
	}
	var object struct {
		Metadata struct{ Annotations map[string]string }
	}
	err = json.NewDecoder(res.Body).Decode(&object)
	return object.Metadata.Annotations, err
}
