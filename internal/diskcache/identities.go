package diskcache

import (
	"strings"

	"golang.org/x/sys/unix"
)

// identityPrefix starts the name of the empty file that stands for an identity.
const identityPrefix = "identity-"

// NoteIdentity records, in the background, an identity whose entries an offline mount is to find. It must suit a file's name.
func (c *Cache) NoteIdentity(identity string) {
	c.identity.Store(&identity)
	go c.Write(c.saveIdentity)
}

func (c *Cache) saveIdentity() {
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
