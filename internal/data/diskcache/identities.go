package diskcache

import (
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

// identityPrefix starts the name of the empty file that stands for an identity.
const identityPrefix = "identity-"

// A receipt is a small entry which says that an identity has been allowed the content of another entry.
const receiptContent = "CISTRCPT"

var receiptSum = checksum.Of([]byte(receiptContent))

// Receipt returns the key of a receipt for k. It shares the half of k's ID by which pins are found, so a pin keeps both.
func (k Key) Receipt(identity string) Key {
	receipt := NewKey(string(k.id[:])+identity, int64(len(receiptContent)), receiptSum, ByStoreSum)
	copy(receipt.id[:len(k.id)/2], k.id[:])
	return receipt
}

func (n name) isReceipt() bool { return n.size == int64(len(receiptContent)) && n.crc == receiptSum }

// HasReceipt takes a result of Key.Receipt.
func (c *Cache) HasReceipt(receipt Key) bool { return c.ReadSmall(receipt, make([]byte, receipt.size)) }

// AddReceipt stores a result of Key.Receipt, if there is room.
func (c *Cache) AddReceipt(receipt Key) {
	claim, _ := c.ClaimSmall(receipt, make([]byte, receipt.size))
	if claim != nil {
		_ = claim.Write([]byte(receiptContent))
	}
}

// NoteIdentity records, in the background, an identity whose entries an offline mount is to find. Close waits for that.
// The identity must suit a file's name.
func (c *Cache) NoteIdentity(identity string) {
	c.identity.Store(&identity)
	c.tasks.Go(func() { c.Write(c.writeIdentity) })
}

func (c *Cache) writeIdentity() {
	identity := c.identity.Load()
	if identity == nil {
		return
	}
	file, _ := c.openInHome(identityPrefix+*identity, unix.O_RDONLY|unix.O_CREAT)
	_ = file.Close() // a nil file gives only an error
}

// Identities returns those that any process has noted.
func (c *Cache) Identities() (identities []string) {
	dir, err := c.openInHome(".", unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(0)
	for _, name := range names {
		if identity, found := strings.CutPrefix(name, identityPrefix); found {
			identities = append(identities, identity)
		}
	}
	return identities
}
