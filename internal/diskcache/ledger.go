package diskcache

import (
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/checksum"
)

const (
	ledgerName = "ledger"
	ledgerSize = 28
	// The bytes whose locks guard the balance, and announce a change that is under way.
	balanceByte = 0
	changeByte  = 1
	// ledgerPatience outlasts any holder that is running. One that is stopped costs this once.
	ledgerPatience = 2 * time.Second
)

var errLedgerHeld = errors.New("a stopped process holds the cache's ledger")

// balance is the ledger's content. The two totals only grow; a scan uses them to allow for what
// other processes did while it ran.
type balance struct{ charged, freed int64 }

func (b balance) used() int64 { return max(b.charged-b.freed, 0) }

func (b balance) encode() []byte {
	raw := append(make([]byte, 0, ledgerSize), "CISTERN1"...)
	raw = binary.LittleEndian.AppendUint64(raw, uint64(b.charged))
	raw = binary.LittleEndian.AppendUint64(raw, uint64(b.freed))
	return binary.LittleEndian.AppendUint32(raw, checksum.Of(raw))
}

func decodeBalance(raw []byte) (b balance, ok bool) {
	if len(raw) != ledgerSize {
		return balance{}, false
	}
	b = balance{int64(binary.LittleEndian.Uint64(raw[8:])), int64(binary.LittleEndian.Uint64(raw[16:]))}
	if b.freed < 0 || b.charged < b.freed || b.charged > 1<<62 || string(b.encode()) != string(raw) {
		return balance{}, false
	}
	return b, true
}

// ledger counts the space that all processes have allocated.
type ledger struct {
	file *os.File

	mu   sync.Mutex // the file lock does not exclude this process's own goroutines
	held bool       // the last wait for the lock ran out, so do not wait again

	changeMu sync.Mutex
	changes  int // under way in this process
}

func openLedger(dir *os.File) (*ledger, error) {
	path := filepath.Join(dir.Name(), ledgerName)
	const flags = unix.O_RDWR | unix.O_NOFOLLOW | unix.O_CLOEXEC
	fd, err := unix.Openat(int(dir.Fd()), ledgerName, flags, 0)
	if errors.Is(err, unix.ENOENT) { // only then, since O_CREAT may wait for a frozen disk
		fd, err = unix.Openat(int(dir.Fd()), ledgerName, flags|unix.O_CREAT, 0o600)
	}
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return &ledger{file: os.NewFile(uintptr(fd), path)}, nil
}

// read takes no lock, so its answer serves for estimates only.
func (l *ledger) read() (b balance, ok bool) {
	var raw [ledgerSize]byte
	n, _ := l.file.ReadAt(raw[:], 0)
	return decodeBalance(raw[:n])
}

// update stores what change makes of the balance. A lost balance starts again from zero.
func (l *ledger) update(change func(b *balance)) (lost bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.lock(); err != nil {
		return false, err
	}
	b, ok := l.read()
	change(&b)
	_, err = l.file.WriteAt(b.encode(), 0)
	return !ok, errors.Join(err, setLock(l.file, unix.F_UNLCK, balanceByte, 1))
}

// beginChange announces that the balance and the disk may disagree until endChange. The announcement
// is a lock, so it ends with a process that is killed.
func (l *ledger) beginChange() {
	l.changeMu.Lock()
	defer l.changeMu.Unlock()
	if l.changes++; l.changes == 1 {
		_ = setLock(l.file, unix.F_RDLCK, changeByte, 1) // without it a scan may be a block off
	}
}

func (l *ledger) endChange() {
	l.changeMu.Lock()
	defer l.changeMu.Unlock()
	if l.changes--; l.changes == 0 {
		_ = setLock(l.file, unix.F_UNLCK, changeByte, 1)
	}
}

// changing reports whether any process is between beginChange and endChange.
func (l *ledger) changing() bool {
	l.changeMu.Lock()
	defer l.changeMu.Unlock()
	_, others := findLock(l.file, changeByte, 1)
	return others || l.changes > 0
}

func (l *ledger) lock() error {
	start := time.Now()
	for pause := 20 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		if err := setLock(l.file, unix.F_WRLCK, balanceByte, 1); !errors.Is(err, ErrBusy) {
			l.held = false
			return err
		}
		if l.held || time.Since(start) > ledgerPatience {
			l.held = true
			return errLedgerHeld
		}
		time.Sleep(pause)
	}
}
