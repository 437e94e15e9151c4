package gcstest

import (
	"net/http"
	"slices"
)

// Rights is a set of the things that a role lets its holder do with objects.
// A call on a folder needs the right of the like call on an object.
type Rights uint8

// The rights. Replacing an object needs MayDelete as well as MayCreate, and only a caller with
// MayList is told that an object is missing.
const (
	MayGet Rights = 1 << iota
	MayList
	MayCreate
	MayDelete
	MayUpdate

	AllRights = MayGet | MayList | MayCreate | MayDelete | MayUpdate
)

var permissions = map[string]Rights{
	"storage.objects.get":    MayGet,
	"storage.objects.list":   MayList,
	"storage.objects.create": MayCreate,
	"storage.objects.delete": MayDelete,
	"storage.objects.update": MayUpdate,
}

// Allow sets what every caller may do, also while requests are under way. A new bucket allows AllRights.
func (b *Bucket) Allow(rights Rights) { b.denied.Store(uint32(AllRights &^ rights)) }

func (b *Bucket) lacks(needed Rights) bool { return Rights(b.denied.Load())&needed != 0 }

// permits replies 403 unless the caller has all of needed.
func (c *call) permits(needed Rights) bool {
	if c.bucket.lacks(needed) {
		c.fail(http.StatusForbidden, "The caller does not have permission.")
		return false
	}
	return true
}

// permitsReplacing is permits for a write over old, which may be nil.
func (c *call) permitsReplacing(old *Object) bool { return old == nil || c.permits(MayDelete) }

// needing returns a handler that runs handle only for a caller with those rights.
func (c *call) needing(needed Rights, handle func()) func() {
	return func() {
		if c.permits(needed) {
			handle()
		}
	}
}

type permissionsResource struct {
	Permissions []string `json:"permissions,omitempty"`
}

// testPermissions needs no rights itself.
func (c *call) testPermissions() {
	respond(c, permissionsResource{Permissions: c.bucket.held(c.query["permissions"])})
}

func (b *Bucket) held(wanted []string) []string {
	return slices.DeleteFunc(wanted, func(name string) bool { return permissions[name] == 0 || b.lacks(permissions[name]) })
}
