package upload

import (
	"bytes"
	"reflect"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/testing/buckettest"
)

func TestNothingIsEasierToReadThanItsFile(t *testing.T) {
	secret := bucket.Attrs{KMSKey: "key", ACL: []bucket.Grant{{Entity: "user-owner", Role: "OWNER"}}}
	for _, r := range routes {
		inSubWorld(t, r.name, func(w *world) {
			check := func(buckettest.Request) (fate buckettest.Fate) {
				for _, name := range w.bucket.Names() {
					o := w.bucket.Object(name)
					if o != nil && o.Size > 0 && (!strings.HasPrefix(name, "f") || o.KMSKey != secret.KMSKey || !reflect.DeepEqual(o.ACL, secret.ACL)) {
						w.Errorf("the bucket holds %+v", o)
					}
				}
				return fate
			}
			w.bucket.SetRule(check)
			f, _ := w.change(r, secret)
			w.ok(f.commit())
			f.append([]byte("more"))
			w.ok(f.commit())
			check(buckettest.Request{})
		})
	}
}

// withSameChecksum adds the polynomial of CRC32C.
func withSameChecksum(data []byte) []byte {
	forged := bytes.Clone(data)
	for i, b := range []byte{0xf1, 0x76, 0xec, 0x05, 0x01} {
		forged[i] ^= b
	}
	return forged
}

func TestOnlyAConfirmedUploadIsOfferedToTheCache(t *testing.T) {
	content := noise(0, 1000)
	for name, c := range map[string]struct {
		prepare func(w *world)
		offered bool
	}{
		"confirmed":        {func(*world) {}, true},
		"another's object": {func(w *world) { w.bucket.Store("f", withSameChecksum(content)) }, false},
		"a lost reply":     {func(w *world) { w.next(1, lostReply, buckettest.Put) }, false},
	} {
		inSubWorld(t, name, func(w *world) {
			w.remote = w.bucket.Open(buckettest.Retrying(w.bucket, request.Policy{}), "data", "")
			f := w.create("f", false)
			f.append(content)
			c.prepare(w)
			w.ok(f.commit())
			local := f.Close()
			defer local.Close()
			if offered := local != nil; offered != c.offered {
				w.Errorf("the spool was offered: %v", offered)
			}
		})
	}
}
