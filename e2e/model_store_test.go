package e2e

import (
	"bytes"
	"maps"
	"path"
	"slices"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

// modelStore is the model's bucket, as another client reaches it.
type modelStore interface {
	// names includes those of folders.
	names() []string
	has(name string, data []byte) bool
	put(name string, data []byte)
	remove(name string)
	setFaults(rule func(gcssim.Request) gcssim.Fault)
}

type simulatedStore struct {
	*world
	verified map[*gcssim.Object]*byte
}

func (s simulatedStore) names() []string { return append(s.bucket.Names(), s.bucket.Folders()...) }

func (s simulatedStore) has(name string, data []byte) bool {
	o := s.bucket.Get(name)
	if o == nil || o.Size != int64(len(data)) {
		return false
	}
	if o.Size > 0 && s.verified[o] != &data[0] && o.CRC32C == checksum.Of(data) {
		s.verified[o] = &data[0]
	}
	return o.Size == 0 || s.verified[o] == &data[0]
}

func (s simulatedStore) put(name string, data []byte) {
	s.bucket.PutObject(gcssim.Object{Name: name, Unfinalized: s.bucket.Zonal && len(data)%2 == 0}, data)
}

func (s simulatedStore) remove(name string) { s.bucket.Delete(name) }

func (s simulatedStore) setFaults(rule func(gcssim.Request) gcssim.Fault) { s.server.SetFaults(rule) }

type s3Store struct {
	*world
	verified map[string]*byte // by ETag
}

func (s s3Store) names() []string { return slices.Collect(maps.Keys(value(s.s3.ETags()))) }

func (s s3Store) has(name string, data []byte) bool {
	head, err := s.s3.Head(name)
	if err != nil || *head.ContentLength != int64(len(data)) {
		return false
	}
	if len(data) > 0 && s.verified[*head.ETag] != &data[0] {
		if stored, _ := s.s3.Get(name); bytes.Equal(stored, data) {
			s.verified[*head.ETag] = &data[0]
		}
	}
	return len(data) == 0 || s.verified[*head.ETag] == &data[0]
}

func (s s3Store) put(name string, data []byte) {
	s.ok(s.s3.Put(name, data))
	for dir := path.Dir(name); dir != "." && s3test.Program() != "minio"; dir = path.Dir(dir) { // or it would remove them at a time of its own
		s.ok(s.s3.Put(dir+"/", nil))
	}
}

func (s s3Store) remove(name string) { s.ok(s.s3.Delete(name)) }

func (s s3Store) setFaults(rule func(gcssim.Request) gcssim.Fault) { s.s3.proxy.SetFaults(rule) }
