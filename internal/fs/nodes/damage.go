package nodes

// FailReaders takes a Change of Pages that hold a wrong byte. Any descriptor of the file may have read that byte, and
// could go on to the end from pages that others fetch. So the node fails from now on, and its name gets a new one.
//
// It reports false if it has only dropped the pages. A file that is open for writing keeps its node, and so its changes.
func (t *Table) FailReaders(c Change) (condemned bool) {
	t.Changed(c)
	t.mu.Lock()
	n := childOf(t.findDir(c.Volume, c.Dir), c.Name)
	if n == nil || n.attrs.VersionID != c.VersionID || t.drafts[n] != nil {
		t.mu.Unlock()
		return false
	}
	notices := t.disown(n, Damaged)
	t.mu.Unlock()
	notices.Await(KernelTimeout)
	return true
}
