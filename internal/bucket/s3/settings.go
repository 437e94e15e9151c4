package s3

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsconfig "github.com/aws/aws-sdk-go-v2/config"
	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// loadSettings gives the SDK decoded copies of its two files. After a byte order mark it would skip the first
// profile in silence, and then take the machine's credentials.
func loadSettings(ctx context.Context, options []func(*awsconfig.LoadOptions) error) (aws.Config, error) {
	config, err := decodedCopy(cmp.Or(os.Getenv("AWS_CONFIG_FILE"), awsconfig.DefaultSharedConfigFilename()))
	if err != nil {
		return aws.Config{}, err
	}
	defer config.Close()
	credentials, err := decodedCopy(cmp.Or(os.Getenv("AWS_SHARED_CREDENTIALS_FILE"), awsconfig.DefaultSharedCredentialsFilename()))
	if err != nil {
		return aws.Config{}, err
	}
	defer credentials.Close()
	return awsconfig.LoadDefaultConfig(ctx, append(options,
		awsconfig.WithSharedConfigFiles([]string{config.Name()}), awsconfig.WithSharedCredentialsFiles([]string{credentials.Name()}))...)
}

// decodedCopy returns a file in memory. A file that cannot be read counts as empty, as it does for the SDK.
func decodedCopy(path string) (*os.File, error) {
	raw, _ := os.ReadFile(path)
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), raw)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	fd, err := unix.MemfdCreate("cistern-aws", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), fmt.Sprintf("/proc/self/fd/%d", fd))
	_, err = file.Write(text)
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}
