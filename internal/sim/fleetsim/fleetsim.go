// Package fleetsim runs nginx as a node of a fleet cache on loopback, for tests, the benchmark and the demo.
package fleetsim

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/cistern-fs/cistern/internal/data/fleet"
)

const startTimeout = 30 * time.Second

// Program returns the path of nginx, which Debian keeps off the PATH of users.
func Program() (string, error) {
	for _, name := range []string{"nginx", "/usr/sbin/nginx"} {
		path, err := exec.LookPath(name)
		if err == nil {
			return path, nil
		}
	}
	return "", errors.New("nginx is not installed; on Debian and Ubuntu, install the package nginx-light")
}

// Node is a running nginx.
type Node struct {
	Address, Dir string
	cmd          *exec.Cmd
	exited       chan struct{}
}

// Start runs a node in dir, with the configuration that configure returns for a free port.
func Start(dir string, configure func(address string) ([]byte, error)) (*Node, error) {
	err := os.MkdirAll(dir, 0o700)
	if err != nil {
		return nil, err
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	n := &Node{Address: l.Addr().String(), Dir: dir}
	config, err := configure(n.Address)
	_ = l.Close() // only now, so that nothing else takes the port meanwhile
	if err == nil {
		err = os.WriteFile(n.configFile(), config, 0o600)
	}
	if err == nil {
		err = n.Restart()
	}
	return n, err
}

func (n *Node) configFile() string { return filepath.Join(n.Dir, "nginx.conf") }

// Restart follows Kill, and returns once the node listens.
func (n *Node) Restart() error {
	program, err := Program()
	if err != nil {
		return err
	}
	pidFile := filepath.Join(n.Dir, "nginx.pid")
	_ = os.Remove(pidFile)
	var output bytes.Buffer
	cmd, exited := exec.Command(program, "-c", n.configFile(), "-g", "daemon off;"), make(chan struct{})
	cmd.Stderr, cmd.SysProcAttr = &output, &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	err = cmd.Start()
	if err != nil {
		return err
	}
	n.cmd, n.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	for deadline := time.After(startTimeout); ; {
		_, err = os.Stat(pidFile) // nginx writes it once it has its port
		if err == nil {
			return nil
		}
		select {
		case <-exited:
			return fmt.Errorf("nginx ended: %s", &output)
		case <-deadline:
			n.Kill()
			return fmt.Errorf("nginx did not start: %s", &output)
		case <-time.After(2 * time.Millisecond):
		}
	}
}

// Signal reaches every process of a node that is running.
func (n *Node) Signal(signal syscall.Signal) {
	select {
	case <-n.exited:
	default:
		_ = syscall.Kill(-n.cmd.Process.Pid, signal)
	}
}

// Kill ends the node at once, as a failure of its machine would.
func (n *Node) Kill() {
	n.Signal(syscall.SIGKILL)
	<-n.exited
}

// StartConfigured is Start for a node that differs from config only in its address, directory and user.
func StartConfigured(dir string, config fleet.NodeConfig) (*Node, error) {
	return Start(dir, func(address string) ([]byte, error) {
		var text bytes.Buffer
		config.Listen, config.Dir = address, dir
		err := config.UseOwnerOfDir()
		if err == nil {
			err = config.Write(&text)
		}
		return text.Bytes(), err
	})
}
