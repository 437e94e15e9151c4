package s3test

import (
	"fmt"
	"net/http"
)

// STS stands in for Amazon's token service. It gives the server's credentials to each web identity that it accepts.
type STS func(token, role string) (accepted bool)

func (accepts STS) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !accepts(r.FormValue("WebIdentityToken"), r.FormValue("RoleArn")) {
		w.WriteHeader(http.StatusForbidden)
		return
	}
	fmt.Fprintf(w, `<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>%s</AccessKeyId>
		<SecretAccessKey>%s</SecretAccessKey><SessionToken></SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration></Credentials>
		</AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`, KeyID, Secret)
}
