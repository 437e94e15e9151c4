package content

import (
	"errors"
	"io"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// Local is a file on this machine that holds exactly an object's content, and that nobody writes to any more.
type Local interface {
	io.ReaderAt
	io.Closer
	Name() string
}

// ingestStage says how far a local file is on its way to becoming the cache's entry. Until it is settled, reads store nothing.
type ingestStage uint8

const (
	ingestSettled ingestStage = iota
	ingestSumming
	ingestLinking
)

// Ingest puts local in the disk cache in the background, and serves reads from it meanwhile. It closes local.
func (o *Object) Ingest(local Local) {
	if !o.cacheable {
		_ = local.Close()
		return
	}
	f := o.Bucket.store.open(o)
	if !f.fits() {
		f.close()
		_ = local.Close()
		return
	}
	f.mu.Lock()
	earlier := f.load.local
	f.load.local, f.load.ingest = local, ingestSumming
	f.sealer.syncWanted = true // local stays open until then
	f.load.begin()
	f.mu.Unlock()
	closeLocal(earlier)
	ingest := func() {
		defer f.close()
		f.adopt(local)
		_ = f.load.run(f.ctx, noProgress) // it copies whatever is missing, and seals the entry
		closeLocal(f.load.takeLocal())
	}
	spawned := f.store.spawn(ingest)
	if !spawned {
		ingest()
	}
}

// adopt makes a large file the cache's entry, if both are on one file system.
func (f *file) adopt(local Local) {
	defer f.enterIngestStage(ingestSettled)
	entry := f.entry.Load()
	if entry == nil || f.disk().Err() != nil {
		return
	}
	adoption, err := entry.PrepareAdoption(f.ctx, local.Name())
	if errors.Is(err, diskcache.ErrCorrupt) {
		closeLocal(f.load.takeLocal())
	}
	if err != nil {
		return
	}
	defer adoption.Close()
	f.enterIngestStage(ingestLinking)
	if f.ctx.Err() != nil { // the file has been renamed or removed
		return
	}
	f.noteAllowed() // first, since a reader may find the entry as soon as it is linked
	returned := f.disk().WatchChange()
	defer returned()
	_ = adoption.Complete() // the load that follows copies the file instead
}

func (f *file) enterIngestStage(stage ingestStage) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.load.ingest = stage
	f.signal()
}

func (f *file) ingesting() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.load.ingest != ingestSettled
}

// takeLocal returns nil if there is none.
func (l *loader) takeLocal() (local Local) {
	l.file.mu.Lock()
	defer l.file.mu.Unlock()
	local, l.local = l.local, nil
	return local
}

func closeLocal(local Local) {
	if local != nil {
		_ = local.Close()
	}
}
