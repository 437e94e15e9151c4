package openfile

import (
	"context"
	"errors"
	"sync"

	"github.com/cistern-fs/cistern/internal/fs/nodes"
	"github.com/cistern-fs/cistern/internal/fs/notify"
)

// Preserve keeps every uncommitted change on disk, in case the process is killed. It waits for no request.
func (t *Table) Preserve() {
	for _, open := range t.filesIn(state.uncommitted) {
		open.draft.Preserve(errors.New("the mount is stopping"))
	}
}

// FetchMapped makes the kernel send what has been changed through shared mappings.
func (t *Table) FetchMapped(ctx context.Context) {
	var tickets []*notify.Ticket
	for _, open := range t.filesIn(state.hasNamedDraft) {
		// The kernel writes a dirty page back before it drops it.
		tickets = append(tickets, t.Nodes.Changed(nodes.KernelCopyOf(open.file.node)))
	}
	for _, ticket := range tickets {
		_ = ticket.Wait(ctx)
	}
}

// SyncWhole commits the files that are whole at any moment: logs, and those changed through mappings.
// Any other would be published half written.
func (t *Table) SyncWhole() {
	t.syncAll(func(f fileView) bool { return f.state == deferred || f.state == written && t.isLog(f) })
}

// ReleaseAll is called after an unmount, at which the kernel drops the releases that it has not delivered. It leaves out a file
// whose writer cannot have closed it, which only a forced unmount allows.
func (t *Table) ReleaseAll() {
	handles := map[*file][]Handle{}
	t.mu.RLock()
	for h, open := range t.handles.Clone() {
		if !open.file.state.midWrite() {
			handles[open.file] = append(handles[open.file], h)
		}
	}
	t.mu.RUnlock()
	var releasing sync.WaitGroup
	for _, ofOneFile := range handles {
		releasing.Go(func() {
			for _, h := range ofOneFile {
				_ = t.Release(h) // A commit that fails logs where it has rescued the file.
			}
		})
	}
	releasing.Wait()
}

// Close is called after the table's context has ended. It rescues uncommitted changes before it does anything that could wait.
func (t *Table) Close() {
	named := t.filesIn(state.hasNamedDraft)
	for _, open := range named {
		open.draft.Rescue(errors.New("the mount ended while the file was open"))
	}
	for _, open := range named {
		_ = open.draft.Close().Close() // Closing a nil file only returns an error.
	}
	for _, open := range t.filesIn(state.isUnlinked) {
		t.dropUnlinked(open.file.node, open.draft)
	}
}
