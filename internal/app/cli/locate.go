package cli

import (
	"fmt"
	"slices"

	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

const mountType = "fuse.cistern"

// locate finds the mount that a path lies in. A mount that another process made may have any FUSE type.
func locate(table mounttable.Table, path string) (mounttable.Place, error) {
	place, err := table.Locate(path)
	if err == nil && (path == "" || !place.Mount.IsFUSE()) {
		err = fmt.Errorf("%q is not inside a Cistern mount; findmnt -t %s lists them", path, mountType)
	}
	return place, err
}

// target is some paths of one mount, relative to its root.
type target struct {
	mount mounttable.Entry
	paths []string
}

func locateAll(paths []string) (targets []target, err error) {
	table, err := mounttable.Read()
	if err != nil {
		return nil, err
	}
	for _, path := range paths {
		place, err := locate(table, path)
		if err != nil {
			return nil, err
		}
		i := slices.IndexFunc(targets, func(t target) bool { return t.mount.Device == place.Mount.Device })
		if i < 0 {
			i, targets = len(targets), append(targets, target{mount: place.Mount})
		}
		targets[i].paths = append(targets[i].paths, place.Inside())
	}
	return targets, nil
}
