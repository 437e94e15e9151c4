package control

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"net"
	"os"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

const (
	// dialTimeout covers a mount that has only just been made.
	dialTimeout = 2 * time.Second
	dialPause   = 20 * time.Millisecond
)

var errNotOwner = errors.New("only root and the user who mounted may control this mount")

// dialError is a failure to reach the mount at all, which another try would only repeat.
type dialError struct{ error }

// Listens reports whether the mount has a server. A socket that another user holds in its name does not count.
func Listens(mount mounttable.Entry) bool {
	conn, err := connect(context.Background(), mount)
	if err != nil {
		return errors.Is(err, errNotOwner)
	}
	_ = conn.Close()
	return true
}

func (c *Client) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	for since := time.Now(); ; time.Sleep(dialPause) {
		conn, err := connect(ctx, c.mount)
		if err == nil {
			return conn, nil
		}
		if errors.Is(err, errNotOwner) || ctx.Err() != nil || time.Since(since) >= dialTimeout {
			return nil, dialError{err}
		}
	}
}

// connect tries each of the mount's addresses once. It sends nothing to a peer that it does not trust.
func connect(ctx context.Context, mount mounttable.Entry) (net.Conn, error) {
	failure := fmt.Errorf("no Cistern process answers for %s; it has died, or runs in another network namespace, or this is another program's mount", mount.Dir)
	for address := range addresses(mount.Device) {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", address)
		if err != nil {
			continue
		}
		err = checkPeer(conn, mount)
		if err == nil {
			return conn, nil
		}
		_ = conn.Close()
		if !errors.Is(failure, errNotOwner) {
			failure = err
		}
	}
	return nil, failure
}

// checkPeer distrusts the name, since any user may take an abstract one.
func checkPeer(conn net.Conn, mount mounttable.Entry) error {
	peer, err := peerOf(conn)
	if err != nil {
		return err
	}
	switch own, server := os.Geteuid(), int(peer.Uid); {
	case server != 0 && server != own && server != mount.Owner:
		return fmt.Errorf("the socket of %s is held by user %d, who did not mount it; run the command as that user if that is as it should be", mount.Dir, server)
	case own != 0 && own != server:
		return fmt.Errorf("%s: %w", mount.Dir, errNotOwner)
	}
	return nil
}

// Address returns the usual socket of the mount whose device is MAJOR:MINOR.
func Address(device string) string { return "@cistern/" + device }

// newSubstitute returns an address that nobody can take in advance, for a mount whose usual one is taken.
func newSubstitute(device string) string { return Address(device) + "/" + rand.Text() }

// addresses yields the usual address and then the substitutes. Anyone may be behind any of them.
func addresses(device string) iter.Seq[string] {
	const flagsColumn, pathColumn, listening = 3, 7, "00010000"
	return func(yield func(string) bool) {
		if !yield(Address(device)) {
			return
		}
		sockets, _ := os.ReadFile("/proc/net/unix")
		prefix := Address(device) + "/"
		for row := range strings.Lines(string(sockets)) {
			columns := strings.Fields(row)
			if len(columns) <= pathColumn || columns[flagsColumn] != listening || !strings.HasPrefix(columns[pathColumn], prefix) {
				continue
			}
			if !yield(columns[pathColumn]) {
				return
			}
		}
	}
}
