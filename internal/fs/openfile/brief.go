package openfile

import "github.com/cistern-fs/cistern/internal/fs/journal"

// Code makes a Record a brief record of the kind journal.ChangedHandles. That has no drafts and no Backings.
func (s *Record) Code(c *journal.Codec) {
	journal.Slice(c, &s.Handles, codeHandle)
	journal.Slice(c, &s.Files, codeFile)
	journal.Slice(c, &s.Closing, journal.Int[int32])
}

func codeHandle(c *journal.Codec, s *HandleRecord) {
	journal.Int(c, &s.Handle)
	journal.Int(c, &s.Node)
	if s.Node == 0 {
		return
	}
	journal.Bool(c, &s.Access.Write)
	journal.Bool(c, &s.Access.Append)
	journal.Int(c, &s.Opener)
	journal.Int(c, &s.Route)
	journal.Int(c, &s.Loss)
}

func codeFile(c *journal.Codec, s *FileRecord) {
	journal.Int(c, &s.Node)
	journal.Int(c, &s.State)
	journal.Int(c, &s.Backing)
}
