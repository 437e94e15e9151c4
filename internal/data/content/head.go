package content

import (
	"os"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// Head returns the first n bytes of a cache file that Hold has returned, or nil if the disk does not give them.
func (o *Object) Head(cached *os.File, n int) []byte {
	head, _ := diskcache.Read(o.disk(), func() []byte {
		head := make([]byte, n)
		_, err := cached.ReadAt(head, 0)
		if err != nil {
			return nil
		}
		return head
	}, nil)
	return head
}
