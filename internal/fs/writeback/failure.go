package writeback

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/data/rescue"
)

// maxNotices bounds the failures that are remembered after their changes have been given up.
const maxNotices = 1000

// Failure is a change that the bucket has refused, or that met another client's.
type Failure struct {
	Bucket string
	Object string
	Change string // such as "write" or "rename from a/b"
	Reason string
	Kept   string // the path of its rescued content, or ""
	// Holds says that later changes wait for it.
	Holds bool
}

func (f Failure) String() string {
	text := fmt.Sprintf("%q: %s: %s", f.Object, f.Change, f.Reason)
	if f.Kept != "" {
		text += "; its content is kept in " + f.Kept
	}
	return text
}

func (r *record) describe() string {
	switch {
	case r.Op == move:
		return fmt.Sprintf("rename from %q", r.From)
	case r.Op == patch:
		return "change of attributes"
	case r.Kind == removal:
		return "removal"
	case r.isDir():
		return "new directory"
	}
	return "write"
}

// holdsLater reports whether later changes may rely on this one. None does on attributes, or on a directory itself.
func (r *record) holdsLater() bool { return r.Op != patch && !r.isDir() }

// fail follows a change that is not to be repeated at once.
func (q *Queue) fail(c *change, cause error) {
	if !c.holdsLater() {
		q.giveUp(c, cause)
		return
	}
	q.rescue(c, cause)
	q.mu.Lock()
	defer q.mu.Unlock()
	isNew := c.cause == nil
	c.state, c.cause = failed, cause
	q.sending--
	q.failed = append(q.failed, c)
	q.signal()
	if isNew {
		q.totals.Failed++
		f := q.failureOf(c)
		q.opts.Log.Error("a change was not stored, and those that follow it are held back; see cistern flush",
			"bucket", q.Name(), "object", c.Name, "change", f.Change, "error", cause, "kept", f.Kept)
	}
}

// giveUp leaves the name as the bucket has it, and lets later changes go on.
func (q *Queue) giveUp(c *change, cause error) {
	q.mu.Lock()
	c.cause = cause
	f := q.failureOf(c)
	q.addNotice(f)
	q.totals.Failed++
	q.recent.Remove(c.Name)
	q.note(&entry{Landed: &landing{Seq: c.Seq, VersionID: q.storedAs(c.key())}})
	q.mu.Unlock()
	q.opts.Log.Warn("a change was not stored", "bucket", q.Name(), "object", f.Object, "change", f.Change, "error", cause)
	q.observer.Dropped(f.Object)
}

// rescue keeps the content of a put among the rescued files, unless it is there. It reports whether nothing would be lost with the change.
func (q *Queue) rescue(c *change, cause error) (safe bool) {
	q.mu.Lock()
	dir := rescue.Dir(q.opts.TempDir)
	if c.Op != put || !c.pending() || c.Rescued != "" {
		q.mu.Unlock()
		return true
	}
	where := q.contentOf(q.names.find(c.Name), c)
	q.files.hold(where.segments)
	r := rescue.Record{
		Endpoint: q.opts.Place.Endpoint, Bucket: q.Name(), Object: c.Name, Replaces: q.storedAs(c.Name),
		Time: time.Now().UTC(), Reason: cause.Error(), Incomplete: errors.Is(cause, errDamaged),
	}
	q.mu.Unlock()
	defer q.releaseSegments(where.segments)
	if where.remote.Name != "" {
		r.Offset, r.StartLost = min(where.remoteEnd(), c.Size), where.remote.Name != c.Name
	}
	content := &localContent{files: &q.files, segments: where.segments}
	defer content.close()
	name, err := dir.Keep(r, c.Size, q.soleFile(where.segments), content)
	if errors.Is(err, errDamaged) {
		return true
	}
	if err != nil {
		q.opts.Log.Error("a file that was not stored cannot be rescued, and stays in the queue", "object", c.Name, "error", err)
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.note(&entry{Amend: &amendment{Seq: c.Seq, Rescued: name}})
	return true
}

// soleFile returns the path of a data file that holds these segments and nothing else, and that will not grow. Otherwise it returns "".
func (q *Queue) soleFile(segments []segment) string {
	if len(segments) != 1 || segments[0].length() <= maxCopied {
		return ""
	}
	var st unix.Stat_t
	path := q.files.path(segments[0].File)
	if unix.Stat(path, &st) != nil || st.Nlink > 1 || st.Size != segments[0].End {
		return ""
	}
	return path
}

// Held says what is to become of the changes that wait behind a failure.
type Held string

// The choices.
const (
	// KeepHeld leaves them, and the failure, in the queue.
	KeepHeld Held = ""
	// SendHeld gives up the changes that have failed, with the later ones to their names, and sends the rest.
	SendHeld Held = "send"
	// RescueHeld gives them all up. Their content is kept among the rescued files.
	RescueHeld Held = "rescue"
)

var errGivenUp = errors.New("it was held back behind a change that failed, and has been given up")

// abandon gives up the failed changes, and those that held chooses. It returns what it has given up besides the failed ones.
func (q *Queue) abandon(held Held) (others []Failure, err error) {
	q.mu.Lock()
	doomed := q.doomed(held)
	q.mu.Unlock()
	for _, c := range doomed {
		safe := q.rescue(c, cmp.Or(c.cause, errGivenUp))
		if !safe {
			return nil, fmt.Errorf("%q cannot be rescued, so it stays in the queue; see the mount's log", c.Name)
		}
	}
	q.mu.Lock()
	if !slices.Equal(doomed, q.doomed(held)) { // the mount has changed those names meanwhile
		q.mu.Unlock()
		return q.abandon(held)
	}
	var e entry
	var names []string
	for _, c := range doomed {
		if c.state != failed {
			c.cause = errGivenUp
			others = append(others, q.failureOf(c))
		}
		e.Drop, names = append(e.Drop, c.Seq), append(names, c.Name, c.From)
	}
	q.note(&e)
	q.mu.Unlock()
	for _, name := range names {
		if name != "" {
			q.forgetStored(name)
			q.observer.Dropped(name)
		}
	}
	return others, nil
}

// The methods below require q.mu.

// doomed returns, in order, the changes that would be given up.
func (q *Queue) doomed(held Held) (doomed []*change) {
	if len(q.failed) == 0 {
		return nil
	}
	tainted := map[string]bool{}
	for _, seq := range slices.Sorted(maps.Keys(q.bySeq)) {
		c := q.bySeq[seq]
		follows := slices.ContainsFunc(c.keys(), func(key string) bool { return tainted[key] })
		if c.pending() && (c.state == failed || follows || held == RescueHeld && q.isHeld(c)) {
			doomed = append(doomed, c)
			for _, key := range c.keys() {
				tainted[key] = tainted[key] || c.alters(key)
			}
		}
	}
	return doomed
}

// isHeld reports whether a pending change cannot be sent until a failure is dealt with.
func (q *Queue) isHeld(c *change) bool {
	if len(q.failed) == 0 {
		return false
	}
	for c != nil && c.run == q.firstRun() && c.state != failed {
		if c.state == sending {
			return false
		}
		c = q.blocker(c)
	}
	return c != nil
}

// held counts the changes of the later runs, and those that wait directly for a failed one.
func (q *Queue) held() int {
	if len(q.failed) == 0 {
		return 0
	}
	count := q.waiting - q.firstRun().size
	for _, c := range q.failed {
		for _, key := range c.keys() {
			for _, later := range q.names.find(key).changes {
				if later.Seq > c.Seq && later.run == c.run {
					count++
				}
			}
		}
	}
	return count
}

// retry puts the failed changes back in their run.
func (q *Queue) retry() {
	for _, c := range q.failed {
		c.due = time.Time{}
		q.requeue(c)
	}
	q.failed = nil
	q.signal()
}

func (q *Queue) failureOf(c *change) Failure {
	f := Failure{Bucket: q.opts.Place.Bucket, Object: c.Name, Change: c.describe(), Reason: c.cause.Error(), Holds: c.state == failed}
	if c.Rescued != "" {
		f.Kept = rescue.Dir(q.opts.TempDir).Path(c.Rescued)
	}
	return f
}

func (q *Queue) addNotice(f Failure) {
	if len(q.notices) == maxNotices {
		q.notices = slices.Delete(q.notices, 0, 1)
	}
	q.notices = append(q.notices, f)
}

// failures returns those that hold changes back, wherever they are, and the others at path.
func (q *Queue) failures(paths ...string) (all []Failure) {
	for _, c := range q.failed {
		all = append(all, q.failureOf(c))
	}
	for _, f := range q.notices {
		if covers(paths, f.Object) {
			all = append(all, f)
		}
	}
	return all
}
