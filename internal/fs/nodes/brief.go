package nodes

import (
	"github.com/cistern-fs/cistern/internal/fs/journal"
	"github.com/cistern-fs/cistern/internal/meta/index"
)

// Code makes a Record a brief record of the kind journal.ChangedNodes. It leaves out what is recorded only at a handover.
func (s *Record) Code(c *journal.Codec) {
	journal.Int(c, &s.Made)
	journal.Slice(c, &s.Nodes, codeNode)
	journal.Slice(c, &s.Absences, codeAbsence)
}

func codeNode(c *journal.Codec, s *NodeRecord) {
	journal.Int(c, &s.ID)
	journal.Int(c, &s.Lookups)
	journal.Int(c, &s.Kind)
	if s.isGone() {
		return
	}
	journal.Int(c, &s.Parent)
	journal.String(c, &s.Name)
	journal.Int(c, &s.Ino)
	journal.Int(c, &s.Fate)
	journal.Bool(c, &s.Detached)
	journal.Int(c, &s.Fetched)
	journal.Int(c, &s.Version.VersionID)
	journal.Int(c, &s.Version.Size)
	journal.Int(c, &s.Version.Checksum)
	journal.Int(c, &s.Version.ChecksumKind)
	journal.Bool(c, &s.Version.Appendable)
	journal.Int(c, &s.Mtime)
	journal.Optional(c, &s.Extra, codeExtra)
	journal.String(c, &s.Path)
	journal.Int(c, &s.OldSize)
	journal.Bool(c, &s.PassedThrough)
	journal.Int(c, &s.Creator)
	journal.Int(c, &s.StoredMtime)
	journal.Int(c, &s.NextMtime)
}

func codeExtra(c *journal.Codec, x *index.Extra) {
	journal.String(c, &x.Target)
	journal.Int(c, &x.Owner.Mode)
	journal.Int(c, &x.Owner.UID)
	journal.Int(c, &x.Owner.GID)
	journal.StringMap(c, &x.Xattrs)
}

func codeAbsence(c *journal.Codec, a *AbsenceRecord) {
	journal.Int(c, &a.Dir)
	journal.String(c, &a.Name)
}

// LookupRecord says that a node has one more lookup. It is a brief record of the kind journal.RepeatedLookup. The order of
// such records does not matter, so they can be written under a read lock.
type LookupRecord ID

// Code implements journal.Brief.
func (s *LookupRecord) Code(c *journal.Codec) { journal.Int(c, s) }
