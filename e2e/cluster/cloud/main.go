// Command cloud stands in for Google's and Amazon's services on the node of e2e/cluster/run.
package main

import (
	"fmt"
	"log"
	"net/http"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/identitytest"
)

// tokenLife is short, so that mounts renew their tokens while the plugin is away.
const tokenLife = 4 * time.Second

func main() {
	storage, err := gcssim.Start()
	if err != nil {
		log.Fatal(err)
	}
	bucket := storage.Bucket("my-bucket")
	for name, size := range map[string]int64{"llm/weights": 1 << 30, "llm/config": 1 << 10, "open/notes": 1 << 10, "stream": 32 << 20, "shared": 32 << 20} {
		bucket.PutSynthetic(name, size)
	}
	for i := range 6 {
		bucket.PutSynthetic(fmt.Sprint("open/hoard/", i), 256<<20)
	}
	google := &identitytest.Server{Storage: storage, TokenLife: tokenLife}
	s3, err := startS3()
	if err != nil {
		log.Fatal(err)
	}
	http.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) { // The driver gives all mounts one endpoint.
		if strings.HasPrefix(r.Header.Get("Authorization"), "AWS4") {
			s3.ServeHTTP(w, r)
		} else {
			google.ServeHTTP(w, r)
		}
	})
	http.HandleFunc("/test/downloaded", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, storage.Settle().Downloaded) })
	http.HandleFunc("/test/exchanges", func(w http.ResponseWriter, r *http.Request) { fmt.Fprintln(w, google.Exchanges(r.FormValue("of"))) })
	http.HandleFunc("/test/object", func(w http.ResponseWriter, r *http.Request) {
		o := bucket.Get(r.FormValue("name"))
		if o == nil {
			http.NotFound(w, r)
			return
		}
		_ = o.WriteRange(w, 0, o.Size)
	})
	log.Fatal(http.ListenAndServe(":9000", nil))
}
