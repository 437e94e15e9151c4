package gcssim

import (
	"net/http"
	"slices"
	"strings"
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

// Grant is one entry of an object's access control list, which is kept and shown but not enforced.
type Grant struct {
	Entity string `json:"entity"`
	Role   string `json:"role"`
}

// scope is the names under a prefix, for the holder of one token.
type scope struct{ token, prefix string }

// Allow sets what every caller may do, also while requests are under way. A new bucket allows AllRights.
func (b *Bucket) Allow(rights Rights) { b.denied.Store(uint32(AllRights &^ rights)) }

// AllowToken narrows what the holder of a token may do under a prefix. Of its prefixes, the longest that fits a name decides.
func (b *Bucket) AllowToken(token, prefix string, rights Rights) {
	b.rightsMu.Lock()
	defer b.rightsMu.Unlock()
	if b.scopes == nil {
		b.scopes = map[scope]Rights{}
	}
	b.scopes[scope{token, prefix}] = rights
}

// DisableKey makes the content and the checksums of objects under a customer-managed key unreadable.
func (b *Bucket) DisableKey() { b.keyDisabled.Store(true) }

func (b *Bucket) isLocked(o *Object) bool { return o.KMSKey != "" && b.keyDisabled.Load() }

func (b *Bucket) lacks(token, name string, needed Rights) bool {
	b.rightsMu.RLock()
	defer b.rightsMu.RUnlock()
	held, longest := AllRights, -1
	for s, rights := range b.scopes {
		if s.token == token && strings.HasPrefix(name, s.prefix) && len(s.prefix) > longest {
			held, longest = rights, len(s.prefix)
		}
	}
	return (Rights(b.denied.Load())|^held)&needed != 0
}

func (c *call) token() string { return strings.TrimPrefix(c.r.Header.Get("Authorization"), "Bearer ") }

// permits replies 403 unless the caller has all of needed, for the name that the request is about.
func (c *call) permits(needed Rights) bool { return c.permitsOn(c.object, needed) }

func (c *call) permitsOn(name string, needed Rights) bool {
	if c.bucket.lacks(c.token(), name, needed) {
		c.fail(http.StatusForbidden, "The caller does not have permission.")
		return false
	}
	return true
}

// permitsReplacing is permits for a write over old, which may be nil.
func (c *call) permitsReplacing(old *Object) bool {
	return old == nil || c.permitsOn(old.Name, MayDelete)
}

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
	respond(c, permissionsResource{Permissions: c.held(c.query["permissions"])})
}

func (c *call) held(wanted []string) []string {
	return slices.DeleteFunc(wanted, func(name string) bool {
		return permissions[name] == 0 || c.bucket.lacks(c.token(), "", permissions[name])
	})
}
