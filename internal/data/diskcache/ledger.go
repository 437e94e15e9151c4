package diskcache

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	ledgerName = "ledger"
	// balanceByte is the byte whose lock guards the ledger's content.
	balanceByte = 0
	// Each shard has shardSpan bytes of the ledger from entryBytes on. They exist only to be locked, one for each entry.
	entryBytes    = 1 << 32
	shardSpan     = 1 << 24
	maxSpareFiles = 4
)

// ledger is the file that counts the space that all processes have allocated.
type ledger struct {
	dir      *os.File
	file     *os.File
	lastUsed atomic.Int64 // as of the last read that succeeded

	balanceWait lockWait
	shardWaits  [shards]lockWait

	mu      sync.Mutex // the file lock does not exclude this process's own goroutines
	working balanceBuffer

	spareMu sync.Mutex
	spare   []*os.File // descriptors that hold no lock
	closed  bool
}

// balanceBuffer is a balance with room for its encoding.
type balanceBuffer struct {
	balance
	raw [ledgerSize]byte
}

func openLedger(dir *os.File) (*ledger, error) {
	l := &ledger{dir: dir}
	file, err := l.open(0)
	if errors.Is(err, unix.ENOENT) { // only then, since O_CREAT may wait for a frozen disk
		file, err = l.open(unix.O_CREAT)
	}
	l.file = file
	return l, err
}

func (l *ledger) open(flags int) (*os.File, error) {
	path, fd := filepath.Join(l.dir.Name(), ledgerName), -1
	err := withFd(l.dir, func(dir int) (err error) {
		fd, err = unix.Openat(dir, ledgerName, flags|unix.O_RDWR|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
		return err
	})
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// used takes no lock, so its answer serves for estimates only.
func (l *ledger) used() int64 {
	var raw [totalsSize]byte
	n, _ := l.file.ReadAt(raw[:], 0)
	if t, ok := decodeTotals(raw[:n]); ok {
		l.lastUsed.Store(t.used())
	}
	return l.lastUsed.Load()
}

// account takes no lock either, and checks nothing.
func (l *ledger) account(shard int) (account, error) {
	var raw [accountSize]byte
	_, err := l.file.ReadAt(raw[:], totalsSize+accountsOffset+int64(shard)*accountSize)
	if err != nil && !errors.Is(err, io.EOF) {
		return account{}, err
	}
	return decodeAccount(raw[:]), nil
}

// read fills b, and reports whether the file held all of it. Without the lock, a write can make it seem damaged.
func (l *ledger) read(b *balanceBuffer) (intact bool, err error) {
	n, err := l.file.ReadAt(b.raw[:], 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return false, err
	}
	return b.decode(b.raw[:n]), nil
}

// update stores what change makes of the balance. It reports whether some of the old one was lost.
func (l *ledger) update(change func(b *balance)) (lost bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err = l.lock()
	if err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, setLock(l.file, unix.F_UNLCK, balanceByte, 1)) }()
	b := &l.working
	intact, err := l.read(b)
	if err != nil {
		return false, err
	}
	change(&b.balance)
	l.lastUsed.Store(b.used())
	_, err = l.file.WriteAt(b.appendTo(b.raw[:0]), 0)
	return !intact, err
}

func (l *ledger) lock() error {
	return l.balanceWait.retry(func() error { return setLock(l.file, unix.F_WRLCK, balanceByte, 1) })
}

// shardLock is a lock on one or all of a shard's entries.
type shardLock struct {
	file  *os.File
	shard int
}

// lockEntry locks all forms of an entry until unlock is called. It does not wait.
func (l *ledger) lockEntry(n name, kind int16) (shardLock, error) {
	within := int64(n.id[1])<<16 | int64(n.id[2])<<8 | int64(n.id[3])
	return l.lockRange(kind, n.shardIndex(), within, 1)
}

// awaitEntry is lockEntry that waits.
func (l *ledger) awaitEntry(n name, kind int16) (lock shardLock, err error) {
	err = l.shardWaits[n.shardIndex()].retry(func() (err error) {
		lock, err = l.lockEntry(n, kind)
		return err
	})
	return lock, err
}

// lockShard is lockEntry for all of a shard's entries.
func (l *ledger) lockShard(shard int) (shardLock, error) {
	return l.lockRange(unix.F_WRLCK, shard, 0, shardSpan)
}

// lockRange takes a descriptor of its own, so that the lock excludes this process's other goroutines too.
func (l *ledger) lockRange(kind int16, shard int, within, length int64) (shardLock, error) {
	file, err := l.takeFile()
	if err != nil {
		return shardLock{}, err
	}
	err = setLock(file, kind, entryBytes+int64(shard)*shardSpan+within, length)
	if err != nil {
		l.putFile(file)
		return shardLock{}, err
	}
	return shardLock{file, shard}, nil
}

func (l *ledger) unlock(lock shardLock) {
	defer l.shardWaits[lock.shard].wake()
	err := setLock(lock.file, unix.F_UNLCK, 0, 0)
	if err != nil {
		_ = lock.file.Close()
		return
	}
	l.putFile(lock.file)
}

func (l *ledger) takeFile() (*os.File, error) {
	l.spareMu.Lock()
	last := len(l.spare) - 1
	if last < 0 {
		l.spareMu.Unlock()
		return l.open(0)
	}
	defer l.spareMu.Unlock()
	file := l.spare[last]
	l.spare = l.spare[:last]
	return file, nil
}

func (l *ledger) putFile(file *os.File) {
	l.spareMu.Lock()
	kept := !l.closed && len(l.spare) < maxSpareFiles
	if kept {
		l.spare = append(l.spare, file)
	}
	l.spareMu.Unlock()
	if !kept {
		_ = file.Close()
	}
}

func (l *ledger) close() {
	l.spareMu.Lock()
	spare := l.spare
	l.spare, l.closed = nil, true
	l.spareMu.Unlock()
	for _, file := range spare {
		_ = file.Close()
	}
	_ = l.file.Close()
}
