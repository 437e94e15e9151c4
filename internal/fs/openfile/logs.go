package openfile

import (
	"context"

	"github.com/cistern-fs/cistern/internal/data/filetype"
)

// SyncLogs commits the files that are whole at any moment.
func (t *Table) SyncLogs() { t.syncAll(t.isLog) }

// isLog is true of a file that is open for appending. With a commit interval it is also true of one that a program writes
// from its start, as after "job > log", if its name and its first bytes leave no doubt that it is no checkpoint.
func (t *Table) isLog(f fileView) bool {
	if f.appenders > 0 {
		return true
	}
	growing := f.draft.GrowingFor()
	if t.CommitInterval == 0 || growing == 0 || f.draft.Size() == 0 {
		return false
	}
	ctx, cancel := context.WithTimeout(t.ctx, t.CommitInterval)
	defer cancel()
	head := make([]byte, filetype.HeadBytes)
	n, err := f.draft.ReadAt(ctx, head, 0)
	if err != nil {
		return false
	}
	return filetype.IsLog(t.Nodes.View(f.file.node).Name, head[:n], growing >= t.CommitInterval)
}
