package writeback

import (
	"encoding/json"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// op is what a change does. Its values are part of the format.
type op string

const (
	put          op = "put"
	move         op = "move"
	patch        op = "patch"
	remove       op = "remove"
	makeFolder   op = "make-folder"
	removeFolder op = "remove-folder"
)

// folderMark ends the key of a folder, which an object of the same name may lie beside.
const folderMark = "\x00"

// record is a change as the log has it.
type record struct {
	Seq int64 `json:"seq"`
	// Run numbers the changes that travel together. It is 0 for a copy that is never sent.
	Run  int64  `json:"run"`
	Kind kind   `json:"kind"`
	Op   op     `json:"op"`
	Name string `json:"name"`
	// From is the name that a move leaves, or that of the object to which a put adds.
	From string `json:"from,omitempty"`
	// Replaces and FromVersion are what the bucket had under the two names. They count only for a name with no earlier change.
	Replaces    bucket.VersionID `json:"replaces,omitempty"`
	FromVersion bucket.VersionID `json:"from_version,omitempty"`
	// IfAttrs is that of bucket.Target.
	IfAttrs bucket.AttrsID `json:"if_attrs,omitempty"`
	Time    int64          `json:"time"` // of the oldest change that was folded into it, in nanoseconds since 1970

	// The rest describes the object that it leaves under Name.
	VersionID    bucket.VersionID    `json:"version,omitempty"`
	Size         int64               `json:"size,omitempty"`
	Checksum     uint32              `json:"checksum,omitempty"`
	ChecksumKind bucket.ChecksumKind `json:"checksum_kind,omitempty"`
	// The first BaseSize bytes of a put are those of From, and the others lie in Segments.
	BaseChecksum uint32    `json:"base_checksum,omitempty"`
	BaseSize     int64     `json:"base_size,omitempty"`
	Segments     []segment `json:"segments,omitempty"`
	// Attrs stay encoded, which takes a quarter of the memory.
	Attrs   json.RawMessage `json:"attrs,omitempty"`
	Edit    *edit           `json:"edit,omitempty"`
	Rescued string          `json:"rescued,omitempty"` // the name of its content among the rescued files
}

type state uint8

const (
	queued  state = iota // in its run, which may not be the first
	blocked              // behind another change of its run
	sending
	failed
	landed // the bucket has it, and the mount still shows the provisional version
	done
	dropped
	local // a copy for the readers of a removed file
)

// change is guarded by Queue.mu. Its record does not change while it is being sent.
type change struct {
	record
	state state
	// sealed means that it may have reached the bucket, or that a flush waits for it. Nothing is folded into it then.
	sealed bool
	tried  bool // a request for it may have been sent
	place  int  // in its run's heap
	due    time.Time
	run    *run
	behind []*change // those that it blocks
	result *bucket.Object
	cause  error // of its failure
}

func (c *change) pending() bool { return c.state <= failed }

// key is where the overlay files the change's own name.
func (r *record) key() string {
	if r.Op == makeFolder || r.Op == removeFolder {
		return r.Name + folderMark
	}
	return r.Name
}

// keys returns one or two.
func (r *record) keys() []string {
	if r.From == "" || r.From == r.Name {
		return []string{r.key()}
	}
	return []string{r.Name, r.From}
}

// alters reports whether the change decides what one of its keys stands for. A put only reads another object that it adds to.
func (r *record) alters(key string) bool { return r.Op != put || key == r.Name }

// leaves reports whether something has a key that the change alters.
func (r *record) leaves(key string) bool {
	return r.Op != remove && r.Op != removeFolder && key == r.key()
}

func (r *record) isDir() bool { return strings.HasSuffix(r.Name, "/") }

func (r *record) version() bucket.Version {
	return bucket.Version{VersionID: r.VersionID, Size: r.Size, Checksum: r.Checksum, ChecksumKind: r.ChecksumKind}
}

func (r *record) setVersion(v bucket.Version) {
	r.VersionID, r.Size, r.Checksum, r.ChecksumKind = v.VersionID, v.Size, v.Checksum, v.ChecksumKind
}

func (r *record) object() *bucket.Object {
	return &bucket.Object{Name: r.Name, Version: r.version(), Updated: time.Unix(0, r.Time), Attrs: decodeAttrs(r.Attrs)}
}

func newProvisionalID() bucket.VersionID { return bucket.VersionID(-1 - rand.Int64()) }
