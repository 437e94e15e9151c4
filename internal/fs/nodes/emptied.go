package nodes

import (
	"strings"

	"github.com/cistern-fs/cistern/internal/fs/volume"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

const maxEmptied = 1 << 16

type dirKey struct {
	volume *volume.Volume
	path   string
}

func (d *directory) key() dirKey { return dirKey{d.volume, d.path} }

// emptiedDirs holds the directories without a placeholder from which this mount has removed what may
// have been the last object. They stay until they are removed, as on any file system.
// It changes only while the whole table is locked.
type emptiedDirs struct {
	names map[dirKey]map[string]index.Stamp // The names are grouped by parent. Each stamp is that of the removal.
	count int
}

func (x *emptiedDirs) has(parent *directory, name string) bool {
	return x.names[parent.key()][name] != 0
}

func (x *emptiedDirs) add(parent dirKey, name string, at index.Stamp) {
	x.remove(parent, name)
	for other, names := range x.names {
		if x.count < maxEmptied {
			break
		}
		x.count -= len(names)
		delete(x.names, other)
	}
	if x.names[parent] == nil {
		x.names[parent] = map[string]index.Stamp{}
	}
	x.names[parent][name] = at
	x.count++
}

func (x *emptiedDirs) remove(parent dirKey, name string) {
	names := x.names[parent]
	if names[name] == 0 {
		return
	}
	delete(names, name)
	x.count--
	if len(names) == 0 {
		delete(x.names, parent)
	}
}

// confirm drops a directory in which the bucket has had objects since the removal.
func (x *emptiedDirs) confirm(parent *directory, name string, seen index.Stamp) {
	removed := x.names[parent.key()][name]
	if removed != 0 && seen > removed && x.names[dirKey{parent.volume, parent.path + name + "/"}] == nil {
		x.remove(parent.key(), name)
	}
}

// takeUnder removes the directories under top, and returns them by their parents' paths below top.
func (x *emptiedDirs) takeUnder(top dirKey) map[string]map[string]index.Stamp {
	taken := map[string]map[string]index.Stamp{}
	for key, names := range x.names {
		if rest, under := strings.CutPrefix(key.path, top.path); under && key.volume == top.volume {
			taken[rest] = names
			x.count -= len(names)
			delete(x.names, key)
		}
	}
	return taken
}
