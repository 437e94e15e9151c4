package supervisor

import (
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/kernel/fusefs"
)

const (
	maxMessageBytes = 200 << 10
	maxMessageFiles = 2
)

// kind is the type of a message. A supervisor outlives upgrades, so every later server must understand these.
type kind string

const (
	// To a server.
	prepare  kind = "prepare"   // with the settings and the journal
	begin    kind = "begin"     // with the history, and with the connection and its descriptor if there is one
	stop     kind = "stop"      // as the first signal does
	hurry    kind = "hurry"     // as the second does
	handOver kind = "hand-over" // the new program is ready
	refused  kind = "refused"   // the new program is not, and Text says why

	// From a server.
	ready    kind = "ready"
	serving  kind = "serving" // with the connection and its descriptor, from the first server
	stopping kind = "stopping"
	failed   kind = "failed"   // Text says why
	upgrade  kind = "upgrade"  // Text is the new program's path
	declined kind = "declined" // the server goes on after all
	left     kind = "left"     // the server has recorded its state, and reads no more requests
)

type message struct {
	Kind       kind
	Text       string
	Settings   json.RawMessage
	History    History
	Connection *fusefs.Connection

	files []*os.File
}

// History is what has happened to a mount before its present server.
type History struct {
	Restarts     int
	Cause        string // of this server's start; "" for the first
	UpgradeError string // of the last upgrade, if the program from before it had to be brought back
}

// link is one end of the socket between a supervisor and a server.
type link struct{ conn *net.UnixConn }

// newLink closes file.
func newLink(file *os.File) (link, error) {
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return link{}, err
	}
	socket, ok := conn.(*net.UnixConn)
	if !ok {
		return link{}, errors.Join(errors.New("not a Unix socket"), conn.Close())
	}
	return link{socket}, nil
}

func (l link) send(m message) error {
	text, err := json.Marshal(m)
	if err != nil {
		return err
	}
	var rights []byte
	for _, file := range m.files {
		rights = append(rights, unix.UnixRights(int(file.Fd()))...)
	}
	_, _, err = l.conn.WriteMsgUnix(text, rights, nil)
	return err
}

// notify ignores the error of a send. That means that the other end has died, which the next receive reports.
func (l link) notify(k kind, text string) { _ = l.send(message{Kind: k, Text: text}) }

func (l link) receive() (m message, err error) {
	text, rights := make([]byte, maxMessageBytes), make([]byte, maxMessageFiles*unix.CmsgSpace(4))
	textLength, rightsLength, _, _, err := l.conn.ReadMsgUnix(text, rights)
	if err != nil {
		return m, err
	}
	if textLength == 0 {
		return m, io.EOF
	}
	parts, _ := unix.ParseSocketControlMessage(rights[:rightsLength])
	for _, part := range parts {
		fds, _ := unix.ParseUnixRights(&part)
		for _, fd := range fds {
			m.files = append(m.files, os.NewFile(uintptr(fd), "received"))
		}
	}
	err = json.Unmarshal(text[:textLength], &m)
	return m, err
}
