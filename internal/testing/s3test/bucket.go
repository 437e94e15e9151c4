package s3test

import (
	"bytes"
	"context"
	"io"
	"net/http"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Bucket is another client's way to a bucket. It does not pass the proxy.
type Bucket struct {
	Name   string
	Client *s3.Client
}

// NewBucket makes an empty one.
func (s *Server) NewBucket() (*Bucket, error) { return s.MakeBucket("b" + bucket.NewID()) }

// MakeBucket is NewBucket with a name.
func (s *Server) MakeBucket(name string) (*Bucket, error) {
	_, err := s.Client.CreateBucket(context.Background(), &s3.CreateBucketInput{Bucket: &name})
	if err == nil && Program() != "minio" {
		err = s.keepEmptyFolders(name)
	}
	return &Bucket{name, s.Client}, err
}

// keepEmptyFolders turns off SeaweedFS's cleaner, which deletes a file that has taken the name of a removed directory.
func (s *Server) keepEmptyFolders(bucket string) error {
	req, err := http.NewRequest(http.MethodPut, s.filer+"/buckets/"+bucket+"?tagging", nil)
	if err != nil {
		return err
	}
	req.Header.Set("Seaweed-X-Amz-Allow-Empty-Folders", "true")
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	return res.Body.Close()
}

// Put stores an object without metadata.
func (b *Bucket) Put(name string, data []byte) error { return b.PutWith(name, data, nil) }

// PutWith takes the headers that follow x-amz-meta-.
func (b *Bucket) PutWith(name string, data []byte, metadata map[string]string) error {
	_, err := b.Client.PutObject(context.Background(), &s3.PutObjectInput{Bucket: &b.Name, Key: &name, Body: bytes.NewReader(data), Metadata: metadata})
	return err
}

// PutWithChecksum stores an object as the AWS CLI does.
func (b *Bucket) PutWithChecksum(name string, data []byte) error {
	_, err := b.Client.PutObject(context.Background(), &s3.PutObjectInput{Bucket: &b.Name, Key: &name, Body: bytes.NewReader(data), ChecksumAlgorithm: types.ChecksumAlgorithmCrc64nvme})
	return err
}

// Head describes an object.
func (b *Bucket) Head(name string) (*s3.HeadObjectOutput, error) {
	return b.Client.HeadObject(context.Background(), &s3.HeadObjectInput{Bucket: &b.Name, Key: &name})
}

// Get downloads an object.
func (b *Bucket) Get(name string) ([]byte, error) {
	reply, err := b.Client.GetObject(context.Background(), &s3.GetObjectInput{Bucket: &b.Name, Key: &name})
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	return io.ReadAll(reply.Body)
}

// Delete removes an object.
func (b *Bucket) Delete(name string) error {
	_, err := b.Client.DeleteObject(context.Background(), &s3.DeleteObjectInput{Bucket: &b.Name, Key: &name})
	return err
}

// ETags returns those of all objects, by name.
func (b *Bucket) ETags() (map[string]string, error) {
	etags := map[string]string{}
	for pages := s3.NewListObjectsV2Paginator(b.Client, &s3.ListObjectsV2Input{Bucket: &b.Name}); pages.HasMorePages(); {
		page, err := pages.NextPage(context.Background())
		if err != nil {
			return nil, err
		}
		for _, o := range page.Contents {
			etags[aws.ToString(o.Key)] = aws.ToString(o.ETag)
		}
	}
	return etags, nil
}

// Uploads counts the multipart uploads of a name that have not ended.
func (b *Bucket) Uploads(name string) (int, error) {
	reply, err := b.Client.ListMultipartUploads(context.Background(), &s3.ListMultipartUploadsInput{Bucket: &b.Name, Prefix: &name})
	if err != nil {
		return 0, err
	}
	return len(reply.Uploads), nil
}
