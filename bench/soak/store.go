package main

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

// store is the bucket that the mounts show. No fault reaches get.
type store interface {
	// mountArgs returns the flags that reach the bucket, and then its name.
	mountArgs() []string
	get(name string) (data []byte, exists bool, err error)
	cutNetwork() (restore func() error, err error)
	SetFaults(rule func(gcssim.Request) gcssim.Fault)
	Take() gcssim.Stats
}

type simulated struct {
	*gcssim.Server
	bucket *gcssim.Bucket
}

func (s simulated) mountArgs() []string {
	return []string{"--anonymous-access", "--custom-endpoint=" + s.Endpoint, s.bucket.Name}
}

func (s simulated) get(name string) (data []byte, exists bool, err error) {
	o := s.bucket.Get(name)
	if o == nil {
		return nil, false, nil
	}
	return o.Bytes(), true, nil
}

func (s simulated) cutNetwork() (restore func() error, err error) {
	s.Close()
	return s.Reopen, nil
}

// onS3 is a bucket on a real server, which looks like Amazon's.
type onS3 struct {
	*s3test.Proxy
	server *s3test.Server
	bucket *s3test.Bucket
	cut    atomic.Bool
}

// copyToS3 starts a server that has the world's objects. The caller closes it.
func copyToS3(w *world) (*onS3, error) {
	s3test.UseEnvironment()
	server, err := s3test.Start()
	if err != nil {
		return nil, err
	}
	s := &onS3{Proxy: server.NewProxy(), server: server}
	s.SetDisguise(s3test.Disguise{Nameless: true})
	s.SetShape(gcssim.Regional)
	s.bucket, err = server.NewBucket()
	for _, o := range slices.Concat(w.small, w.large, w.writerDirs) {
		if err == nil {
			err = s.bucket.PutWithChecksum(o.Name, o.Bytes())
		}
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *onS3) Close() {
	s.Proxy.Close()
	s.server.Close()
}

func (s *onS3) mountArgs() []string {
	return []string{"--custom-endpoint=" + s.URL, "s3://" + s.bucket.Name}
}

func (s *onS3) get(name string) (data []byte, exists bool, err error) {
	data, err = s.bucket.Get(name)
	if _, absent := errors.AsType[*types.NoSuchKey](err); absent {
		return nil, false, nil
	}
	return data, true, err
}

func (s *onS3) SetFaults(rule func(gcssim.Request) gcssim.Fault) {
	s.Proxy.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if s.cut.Load() {
			return gcssim.Unavailable
		}
		return rule(r)
	})
}

func (s *onS3) cutNetwork() (restore func() error, err error) {
	s.cut.Store(true)
	s.CloseClientConnections()
	return func() error {
		s.cut.Store(false)
		return nil
	}, nil
}
