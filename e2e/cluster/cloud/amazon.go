package main

import (
	"bytes"
	"encoding/base64"
	"net/http"
	"strings"

	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

// startS3 returns the way to a real server that has a bucket.
func startS3() (http.Handler, error) {
	server, err := s3test.Start()
	if err != nil {
		return nil, err
	}
	bucket, err := server.MakeBucket("my-bucket")
	if err != nil {
		return nil, err
	}
	http.Handle("/aws-sts/", s3test.STS(func(token, role string) bool {
		_, rest, _ := strings.Cut(token, ".")
		encoded, _, _ := strings.Cut(rest, ".")
		claims, _ := base64.RawURLEncoding.DecodeString(encoded)
		return role == "arn:aws:iam::1:role/trainer" && bytes.Contains(claims, []byte(`"aud":["sts.amazonaws.com"]`))
	}))
	http.HandleFunc("/test/s3-object", func(w http.ResponseWriter, r *http.Request) {
		data, err := bucket.Get(r.FormValue("name"))
		if err != nil {
			http.NotFound(w, r)
			return
		}
		_, _ = w.Write(data)
	})
	return server.NewProxy(), nil
}
