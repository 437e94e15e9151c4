package cli

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/cistern-fs/cistern/internal/app/control"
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

func (t target) client() *control.Client { return control.NewClient(t.mount) }

// locateAll groups paths by their mounts. Given none, it returns every mount, with no paths.
func locateAll(paths []string) (targets []target, err error) {
	table, err := mounttable.Read()
	if err != nil {
		return nil, err
	}
	if len(paths) == 0 {
		return everyMount(table)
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

// forEachMount stops at the first error.
func forEachMount(paths []string, send func(*control.Client, control.PathsRequest) error) error {
	targets, err := locateAll(paths)
	for i := 0; i < len(targets) && err == nil; i++ {
		err = send(targets[i].client(), control.PathsRequest{Paths: targets[i].paths})
	}
	return err
}

func everyMount(table mounttable.Table) (targets []target, err error) {
	for _, dir := range slices.Sorted(maps.Keys(table)) {
		e := table[dir]
		if isOurs(e) && !slices.ContainsFunc(targets, func(t target) bool { return t.mount.Device == e.Device }) {
			targets = append(targets, target{mount: e})
		}
	}
	if len(targets) == 0 {
		return nil, errors.New("no bucket is mounted")
	}
	return targets, nil
}

// isOurs tells Cistern under gcsfuse's name from gcsfuse itself by its socket.
func isOurs(e mounttable.Entry) bool {
	return e.Type == mountType || e.Type == "fuse.gcsfuse" && control.Listens(e)
}
