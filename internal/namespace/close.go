package namespace

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cistern-fs/cistern/internal/upload"
)

// cleanUpLimit bounds how long Close tries to delete temporary objects.
const cleanUpLimit = 5 * time.Second

// ReleaseAll follows an unmount, at which the kernel drops the releases that it has not delivered.
// It leaves out a file whose writer cannot have closed it, which only a forced unmount allows.
func (ns *Namespace) ReleaseAll() {
	var releasing sync.WaitGroup
	ns.mu.RLock()
	for n, f := range ns.open {
		if handles, writers := f.handles, f.writers; !f.midWrite {
			releasing.Go(func() {
				for i := range handles {
					_ = ns.Release(n, Access{Write: i < writers}) // a failed commit logs its rescue
				}
			})
		}
	}
	ns.mu.RUnlock()
	releasing.Wait()
}

// Close ends every request, and keeps on disk what has not been committed.
func (ns *Namespace) Close() {
	ns.stop()
	ns.tasks.Wait()
	for _, draft := range ns.drafts(func(*openFile) bool { return true }) {
		draft.Rescue(errors.New("the mount ended while the file was open"))
		draft.Close(closeFile)
	}
	ctx, cancel := context.WithTimeout(context.Background(), cleanUpLimit)
	defer cancel()
	for remote, names := range ns.keptCopies() {
		remote.RemoveTemps(ctx, names...)
	}
}

func (ns *Namespace) keptCopies() map[*upload.Remote][]string {
	ns.mu.RLock()
	defer ns.mu.RUnlock()
	kept := map[*upload.Remote][]string{}
	for n, f := range ns.open {
		if f.keptAs != "" {
			remote := n.volume().Remote
			kept[remote] = append(kept[remote], f.keptAs)
		}
	}
	return kept
}
