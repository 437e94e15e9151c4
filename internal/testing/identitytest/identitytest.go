// Package identitytest stands in for Google's token services, in front of a storage server whose rights differ by identity.
//
// An access token is the name of its identity. No signature is checked.
package identitytest

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"
)

// Where the services are.
const (
	STSPath   = "/sts"
	IAMPath   = "/iam"
	OAuthPath = "/oauth"
)

// Identities with these endings have fewer rights than the others, which have all.
const (
	Stranger = "stranger" // has none
	Lister   = "lister"   // may list, and may get only what lies under OpenDir
	OpenDir  = "open/"
)

// Server is an http.Handler.
type Server struct {
	Storage   http.Handler
	TokenLife time.Duration

	mu        sync.Mutex
	exchanges map[string]int
}

// Exchanges returns how many tokens an identity has been given.
func (s *Server) Exchanges(identity string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.exchanges[identity]
}

func (s *Server) issue(identity string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.exchanges == nil {
		s.exchanges = map[string]int{}
	}
	s.exchanges[identity]++
}

// Token returns what kubelet would give a pod whose service account is subject.
func Token(subject string) string {
	return "e30." + base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"sub": %q}`, subject)) + ".unsigned"
}

// subjectOf returns "" for a token that is malformed or has expired.
func subjectOf(jwt string) string {
	_, rest, _ := strings.Cut(jwt, ".")
	encoded, _, _ := strings.Cut(rest, ".")
	text, _ := base64.RawURLEncoding.DecodeString(encoded)
	var claims struct {
		Sub, Iss string
		Exp      int64
	}
	_ = json.Unmarshal(text, &claims)
	if claims.Exp != 0 && claims.Exp < time.Now().Unix() {
		return ""
	}
	return cmp.Or(claims.Sub, claims.Iss)
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	caller := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	switch path := r.URL.Path; {
	case path == STSPath || path == OAuthPath:
		s.exchange(w, subjectOf(r.FormValue("subject_token")+r.FormValue("assertion")))
	case strings.HasPrefix(path, IAMPath+"/") && caller != "":
		email := strings.TrimSuffix(path[strings.LastIndexByte(path, '/')+1:], ":generateAccessToken")
		s.issue(email)
		fmt.Fprintf(w, `{"accessToken": %q, "expireTime": %q}`, email, time.Now().Add(s.TokenLife).Format(time.RFC3339))
	case mayDo(caller, r):
		s.Storage.ServeHTTP(w, r)
	default:
		http.Error(w, `{"error": {"code": 403, "message": "The caller does not have permission."}}`, http.StatusForbidden)
	}
}

func (s *Server) exchange(w http.ResponseWriter, subject string) {
	w.Header().Set("Content-Type", "application/json")
	if subject == "" {
		http.Error(w, `{"error": "invalid_grant"}`, http.StatusBadRequest)
		return
	}
	s.issue(subject)
	fmt.Fprintf(w, `{"access_token": %q, "token_type": "Bearer", "expires_in": %d}`, subject, int(s.TokenLife.Seconds()))
}

func mayDo(caller string, r *http.Request) bool {
	switch path := r.URL.Path; {
	case caller == "" || strings.HasSuffix(caller, Stranger):
		return false
	case strings.HasSuffix(caller, Lister):
		return r.Method == http.MethodGet && (strings.HasSuffix(path, "/o") || strings.HasSuffix(path, "/storageLayout") || strings.Contains(path, "/"+OpenDir))
	}
	return true
}
