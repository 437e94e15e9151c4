package diskcache

import (
	"encoding/binary"

	"github.com/cistern-fs/cistern/internal/bucket/checksum"
)

const (
	totalsMagic    = "CISTERN1"
	totalsSize     = 28
	accountSize    = 12
	accountsOffset = 16 // after the totals
	// ledgerSize is less than a page, so a process that is killed writes all of it or nothing.
	ledgerSize = totalsSize + accountsOffset + shards*accountSize + 4
	maxCharged = 1 << 62
)

// totals is the start of the ledger, which every release keeps. The two numbers only grow.
type totals struct{ charged, freed int64 }

func (t *totals) used() int64 { return t.charged - t.freed }

func (t *totals) grow(bytes int64) {
	if bytes > 0 {
		t.charged += bytes
	} else {
		t.freed = min(t.freed-bytes, t.charged)
	}
}

func (t *totals) appendTo(raw []byte) []byte {
	start := len(raw)
	raw = binary.LittleEndian.AppendUint64(append(raw, totalsMagic...), uint64(t.charged))
	raw = binary.LittleEndian.AppendUint64(raw, uint64(t.freed))
	return binary.LittleEndian.AppendUint32(raw, checksum.Of(raw[start:]))
}

func decodeTotals(raw []byte) (t totals, ok bool) {
	if len(raw) < totalsSize || string(raw[:len(totalsMagic)]) != totalsMagic || !endsInChecksum(raw[:totalsSize]) {
		return totals{}, false
	}
	t = totals{int64(binary.LittleEndian.Uint64(raw[8:])), int64(binary.LittleEndian.Uint64(raw[16:]))}
	if t.freed < 0 || t.charged < t.freed || t.charged > maxCharged {
		return totals{}, false
	}
	return t, true
}

func endsInChecksum(raw []byte) bool {
	end := len(raw) - 4
	return checksum.Of(raw[:end]) == binary.LittleEndian.Uint32(raw[end:])
}

// account is one shard's part of the totals.
type account struct {
	bytes int64
	// unsettled counts the changes that have begun, and whose effect has not been entered. Any that
	// remain while nobody holds a lock in the shard were cut short, so the shard must be counted again.
	unsettled uint32
}

func decodeAccount(raw []byte) account {
	return account{int64(binary.LittleEndian.Uint64(raw)), binary.LittleEndian.Uint32(raw[8:])}
}

// balance is the ledger's content.
type balance struct {
	totals
	scannedAt int64 // when the last full scan ended, in Unix seconds
	overhead  int64 // what lies outside the shards
	accounts  [shards]account
}

func (b *balance) sum() int64 {
	sum := b.overhead
	for i := range b.accounts {
		sum += b.accounts[i].bytes
	}
	return sum
}

// itemised reports whether the accounts add up to the totals. They do not once a release without accounts has
// used the directory. The totals are then the better figure, until a scan has counted every shard.
func (b *balance) itemised() bool { return b.sum() == b.used() }

// enter records that a shard has grown by bytes, which may be negative.
func (b *balance) enter(shard int, bytes int64) {
	held := b.accounts[shard].bytes
	// An entry that came without its lock can be removed before its shard is counted. The totals never had it either.
	if held+bytes < 0 && b.itemised() {
		bytes = -held
	}
	b.accounts[shard].bytes = max(held+bytes, 0)
	b.grow(bytes)
}

// settle ends some of a shard's changes.
func (b *balance) settle(shard int, changes uint32) {
	b.accounts[shard].unsettled -= min(changes, b.accounts[shard].unsettled)
}

// correct records what a shard was found to hold.
func (b *balance) correct(shard int, bytes int64) {
	if b.itemised() {
		b.grow(bytes - b.accounts[shard].bytes)
	}
	b.accounts[shard].bytes = bytes
}

func (b *balance) appendTo(raw []byte) []byte {
	raw = b.totals.appendTo(raw)
	start := len(raw)
	raw = binary.LittleEndian.AppendUint64(raw, uint64(b.scannedAt))
	raw = binary.LittleEndian.AppendUint64(raw, uint64(b.overhead))
	for i := range b.accounts {
		raw = binary.LittleEndian.AppendUint64(raw, uint64(b.accounts[i].bytes))
		raw = binary.LittleEndian.AppendUint32(raw, b.accounts[i].unsettled)
	}
	return binary.LittleEndian.AppendUint32(raw, checksum.Of(raw[start:]))
}

// decode reports whether raw held both the totals and the accounts. Lost totals are made from the accounts,
// and lost accounts start from zero.
func (b *balance) decode(raw []byte) (intact bool) {
	hasAccounts := len(raw) == ledgerSize && b.decodeAccounts(raw[totalsSize:])
	if !hasAccounts {
		*b = balance{}
	}
	var hasTotals bool
	b.totals, hasTotals = decodeTotals(raw)
	if !hasTotals {
		b.charged = b.sum()
	}
	return hasTotals && hasAccounts
}

func (b *balance) decodeAccounts(raw []byte) (ok bool) {
	b.scannedAt, b.overhead = int64(binary.LittleEndian.Uint64(raw)), int64(binary.LittleEndian.Uint64(raw[8:]))
	ok = endsInChecksum(raw) && uint64(b.overhead) <= maxSize
	for i := range b.accounts {
		b.accounts[i] = decodeAccount(raw[accountsOffset+i*accountSize:])
		ok = ok && uint64(b.accounts[i].bytes) <= maxSize
	}
	return ok
}
