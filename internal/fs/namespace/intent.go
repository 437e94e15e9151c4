package namespace

import (
	"maps"
	"slices"
	"sync"

	"github.com/cistern-fs/cistern/internal/fs/dirops"
	"github.com/cistern-fs/cistern/internal/fs/nodes"
)

// Request identifies a request from the kernel. It stays the same if the request is resent to the mount's next server.
type Request uint64

// intent is an unlink or a rename that is about to change the bucket. It is journalled first, so that if the server
// dies, the next one finishes it. Otherwise the open files that it touches would be looked for under their old names.
type intent struct {
	Request Request
	Node    nodes.ID
	// To, NewName and Target are set only for a rename. Target is 0 if the new name is free.
	To, Target nodes.ID
	NewName    string
	// Temp names the copy that is kept for the readers of a file, or the lock on a directory.
	Temp  string
	Stage dirops.Stage
}

// intents holds the intents that are under way. Its lock is held across no request.
type intents struct {
	mu        sync.Mutex
	open      map[Request]intent
	inherited map[Request]func() error // Each function waits for the outcome of an earlier server's intent.
}

// all requires intents.mu.
func (x *intents) all() []intent { return slices.Collect(maps.Values(x.open)) }

// intend writes an intent to the journal, in place of any earlier one of the same request.
func (ns *Namespace) intend(in intent) {
	ns.editIntents(func() { ns.intents.open[in.Request] = in })
	ns.Record()
}

// fulfilled drops an intent. Its outcome must already be in the tables.
func (ns *Namespace) fulfilled(request Request) {
	ns.editIntents(func() { delete(ns.intents.open, request) })
}

func (ns *Namespace) editIntents(edit func()) {
	if j := ns.opts.Journal; j != nil {
		ns.intents.mu.Lock()
		defer ns.intents.mu.Unlock()
		edit()
		j.store.Defer()
	}
}

// inheritedOutcome returns a function that waits for a request which an earlier server began, or nil for any other request.
func (ns *Namespace) inheritedOutcome(request Request) (wait func() error) {
	ns.intents.mu.Lock()
	defer ns.intents.mu.Unlock()
	wait = ns.intents.inherited[request]
	delete(ns.intents.inherited, request)
	return wait
}

// resume finishes an earlier server's intent in the background. It runs before the first operation, so no path is locked.
func (ns *Namespace) resume(in intent) {
	n, to := ns.Nodes.Get(in.Node), ns.Nodes.Get(in.To)
	if n == nil || in.To != 0 && to == nil { // The kernel has abandoned the request.
		return
	}
	before := ns.Nodes.View(n)
	names := []nodes.Change{oneName(before.Parent, before.Name)}
	var finish func() error
	if to == nil {
		finish = ns.resumeUnlink(n, in)
	} else {
		finish, names = ns.resumeRename(n, to, in), append(names, oneName(to, in.NewName))
	}
	wait := sync.OnceValue(func() error {
		defer ns.Record()
		err := finish()
		for _, name := range names { // A kernel that cannot resend has failed the call, and keeps the names as they were.
			ns.Nodes.Changed(name)
		}
		return err
	})
	ns.intents.mu.Lock()
	ns.intents.open[in.Request], ns.intents.inherited[in.Request] = in, wait
	ns.intents.mu.Unlock()
	ns.tasks.Go(func() { _ = wait() })
}
