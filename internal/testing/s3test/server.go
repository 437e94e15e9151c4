// Package s3test runs a real S3 server on loopback, behind a proxy that counts, slows and breaks requests.
package s3test

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
)

// The server's only credentials.
const (
	KeyID  = "cistern-test"
	Secret = "cistern-test-secret"
)

// ProgramVariable names the server: minio, which is the default, or weed for SeaweedFS.
const ProgramVariable = "CISTERN_S3_SERVER"

const startTimeout = time.Minute

// Server is a running MinIO or SeaweedFS.
type Server struct {
	URL    string
	Client *s3.Client
	filer  string // the URL of that part of SeaweedFS
	dir    string
	cmd    *exec.Cmd
	exited chan struct{}
}

// Program returns the name of the server's program.
func Program() string { return cmp.Or(os.Getenv(ProgramVariable), "minio") }

// Ports in this range lie below those that the kernel gives to other listeners and to connections.
const firstPort, ports = 20000, 12000

var portsTried atomic.Int64

// FreePort returns a port on loopback that nothing listens on just now, and that is unlikely to be taken by chance.
func FreePort() string {
	for {
		port := fmt.Sprint(firstPort + (int64(os.Getpid())*100+portsTried.Add(1))%ports)
		listener, err := net.Listen("tcp", "127.0.0.1:"+port)
		if err == nil {
			_ = listener.Close()
		}
		if !errors.Is(err, syscall.EADDRINUSE) {
			return port
		}
	}
}

func command(dir, port, filerPort string) *exec.Cmd {
	if Program() == "minio" {
		cmd := exec.Command("minio", "server", "--quiet", "--address=127.0.0.1:"+port, "--certs-dir="+dir+"/certs", dir+"/data")
		cmd.Env = append(os.Environ(), "MINIO_ROOT_USER="+KeyID, "MINIO_ROOT_PASSWORD="+Secret, "MINIO_BROWSER=off", "MINIO_UPDATE=off",
			"MINIO_API_ODIRECT=off", "MINIO_KMS_SECRET_KEY=test-key:"+base64.StdEncoding.EncodeToString(make([]byte, 32)))
		return cmd
	}
	args := []string{"server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=" + dir, "-s3", "-s3.port=" + port, "-s3.port.iceberg=0",
		"-volume.max=1000", "-master.volumeSizeLimitMB=256", "-master.telemetry=false", "-s3.port.grpc=" + FreePort(),
		"-filer.port=" + filerPort, "-filer.port.grpc=" + FreePort()}
	for _, part := range []string{"master", "volume"} {
		args = append(args, "-"+part+".port="+FreePort(), "-"+part+".port.grpc="+FreePort())
	}
	cmd := exec.Command(Program(), args...)
	cmd.Env = append(os.Environ(), "AWS_ACCESS_KEY_ID="+KeyID, "AWS_SECRET_ACCESS_KEY="+Secret, "WEED_MASTER_VOLUME_GROWTH_COPY_1=1")
	return cmd
}

// Start returns once the server takes objects. It tries again if another process has taken the port first.
func Start() (s *Server, err error) {
	_, err = exec.LookPath(Program())
	if err != nil {
		return nil, err
	}
	for range 3 {
		s, err = startOn(FreePort())
		if err == nil {
			break
		}
	}
	return s, err
}

func startOn(port string) (*Server, error) {
	dir, err := os.MkdirTemp("", "cistern-s3-")
	if err != nil {
		return nil, err
	}
	filerPort := FreePort()
	s := &Server{URL: "http://127.0.0.1:" + port, filer: "http://127.0.0.1:" + filerPort, dir: dir, cmd: command(dir, port, filerPort), exited: make(chan struct{})}
	s.Client = s3.New(s3.Options{
		BaseEndpoint: &s.URL, UsePathStyle: true, Region: "us-east-1", Credentials: credentials.NewStaticCredentialsProvider(KeyID, Secret, ""),
		Retryer: aws.NopRetryer{},
	})
	var output bytes.Buffer
	s.cmd.Dir, s.cmd.Stdout, s.cmd.Stderr, s.cmd.SysProcAttr = dir, &output, &output, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		runtime.LockOSThread()         // The kernel sends that signal when the thread that started the process ends.
		defer runtime.UnlockOSThread() // Otherwise the thread would end, and it may have started other processes.

		started <- s.cmd.Start()
		_ = s.cmd.Wait()
		close(s.exited)
	}()
	err = <-started
	if err != nil {
		return nil, err
	}
	for deadline := time.After(startTimeout); ; {
		b, err := s.NewBucket()
		if err == nil && b.Put("ready", []byte("?")) == nil {
			return s, nil
		}
		select {
		case <-time.After(50 * time.Millisecond):
			continue
		case <-s.exited:
		case <-deadline:
		}
		s.Close()
		return nil, fmt.Errorf("%s did not start: %w: %.2000s", Program(), err, &output)
	}
}

// Close ends the server, and removes its data.
func (s *Server) Close() {
	_ = s.cmd.Process.Kill()
	<-s.exited
	_ = os.RemoveAll(s.dir)
}

// Shared is one server for all the tests of a package. It starts at its first use.
type Shared struct {
	once   sync.Once
	server *Server
	err    error
}

// Get returns the server.
func (s *Shared) Get() (*Server, error) {
	s.once.Do(func() { s.server, s.err = Start() })
	return s.server, s.err
}

// Close is for TestMain.
func (s *Shared) Close() {
	if s.server != nil {
		s.server.Close()
	}
}

// UseEnvironment gives this process and its children the server's credentials, and keeps them from any others and from the metadata server.
func UseEnvironment() {
	for _, setting := range os.Environ() {
		if name, _, _ := strings.Cut(setting, "="); strings.HasPrefix(name, "AWS_") {
			_ = os.Unsetenv(name)
		}
	}
	for name, value := range map[string]string{
		"AWS_ACCESS_KEY_ID": KeyID, "AWS_SECRET_ACCESS_KEY": Secret,
		"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.DevNull, "AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
	} {
		_ = os.Setenv(name, value) // It fails only for an invalid name.
	}
}
