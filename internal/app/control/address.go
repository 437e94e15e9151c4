package control

import (
	"crypto/rand"
	"iter"
	"os"
	"strings"
)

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
