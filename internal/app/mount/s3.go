package mount

import (
	"context"
	"errors"
	"fmt"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/request"
	"github.com/cistern-fs/cistern/internal/bucket/s3"
)

// This file has all that the package knows of S3.

type s3Client struct {
	*s3.Client
	cfg *config.Config
}

func (s *Storage) newS3Client(ctx context.Context) (*s3Client, error) {
	conn, own := &s.cfg.Connection, &s.cfg.S3
	client, err := s3.NewClient(ctx, s3.Options{
		Endpoint: conn.Endpoint, Region: own.Region, Profile: own.Profile, UserAgent: s.userAgent(), Addressing: s3.Addressing(own.Addressing),
		Anonymous: s.cfg.Auth.Anonymous, RequesterPays: own.RequesterPays, Encryption: own.Encryption, KMSKey: own.KMSKey,
		ListMetadata: own.ListMetadata, Unconditional: own.Unconditional, Log: s.log,
		Connections: request.Connections{
			LocalAddress: conn.LocalAddress, HTTP2: conn.Protocol == config.HTTP2, MaxConns: s.maxConns(), MaxIdleConns: conn.MaxIdleConns, Timeout: conn.Timeout,
		},
	})
	return &s3Client{client, s.cfg}, err
}

func (c *s3Client) open(name string, _ bucket.Capabilities, runner *request.Runner) bucket.Bucket {
	return c.Open(name, c.cfg.FileSystem.OnlyDir, runner)
}

func (c *s3Client) capabilities(ctx context.Context, name, dir string, runner *request.Runner) (bucket.Capabilities, error) {
	return s3.Capabilities(), c.withAdvice(c.Probe(ctx, name, dir, runner), checkNetwork)
}

// checkWrites fails only for a server that is known to be unsafe. After any other failure, the first change asks again.
func (c *s3Client) checkWrites(ctx context.Context, name, dir string, runner *request.Runner) error {
	err := c.CheckConditions(ctx, name, dir, runner)
	if errors.Is(err, s3.ErrIgnoresConditions) {
		return fmt.Errorf("%w, so one client could overwrite another's file; mount with -o ro, or accept that with --s3-unconditional-writes", err)
	}
	return nil
}

func (*s3Client) withAdvice(err error, inOutage string) error {
	switch {
	case errors.Is(err, bucket.ErrUnavailable):
		return fmt.Errorf("%w; %s", err, inOutage)
	case errors.Is(err, bucket.ErrPermission):
		return fmt.Errorf("%w; give credentials that allow s3:ListBucket and s3:GetObject, in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or with --s3-profile, "+
			"or mount a public bucket with --anonymous-access", err)
	}
	return err
}

// onlyOnCloudStorage refuses an option without which the mount would not do what was asked.
func (m *Mount) onlyOnCloudStorage(flag string) error {
	if bucket.IsS3(m.target.Bucket) {
		return fmt.Errorf("%s works only with Cloud Storage; remove it to mount %s", flag, m.target.URL())
	}
	return nil
}
