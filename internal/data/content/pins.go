package content

import (
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/data/diskcache"
)

// The marks that end the owner and the endpoint in a pin's name. No endpoint has either.
const (
	ownerMark    = "\x01"
	endpointMark = "\x00"
)

// PinName says who has pinned what. Its paths start with the bucket's name.
type PinName struct {
	Owner    string // each has its own pins, and "" is all users together
	Endpoint string
	Object   string
	Via      string // the path that was pinned, if it led to the object through a symlink
}

// ParsePinName reads a name that the disk cache holds.
func ParsePinName(text string) (n PinName) {
	lead, paths, _ := strings.Cut(text, endpointMark)
	n.Endpoint, n.Object = lead, paths
	if owner, endpoint, owned := strings.Cut(lead, ownerMark); owned {
		n.Owner, n.Endpoint = owner, endpoint
	}
	if via, object, linked := strings.Cut(paths, diskcache.PinNoteMark); linked {
		n.Via, n.Object = via, object
	}
	return n
}

// text puts a symlink's target in the note, so that a new pin of that path replaces this one wherever it leads by then.
func (n PinName) text() string {
	text := n.Endpoint + endpointMark
	if n.Owner != "" {
		text = n.Owner + ownerMark + text
	}
	if n.Via != "" {
		text += n.Via + diskcache.PinNoteMark
	}
	return text + n.Object
}

// AddTo adds the pin that keeps this version of the object in the disk cache. Owner and via are as in PinName.
func (o *Object) AddTo(pins diskcache.Pins, owner, via string) {
	if o.cacheable {
		pins[PinName{Owner: owner, Endpoint: o.Bucket.endpoint, Object: o.Bucket.name + "/" + o.Name, Via: via}.text()] = o.key
	}
}

// IsPinned reports whether this version has a pin.
func (o *Object) IsPinned() bool {
	return o.cacheable && slices.ContainsFunc(append(o.otherKeys(), o.key), o.disk().IsPinned)
}

// PinsUnder returns a test for the pins whose object or symlink is path, or lies in the directory path.
func (b *Bucket) PinsUnder(path string) func(PinName) bool {
	file := strings.TrimSuffix(b.name+"/"+path, "/")
	covers := func(name string) bool { return name == file || strings.HasPrefix(name, file+"/") }
	return func(n PinName) bool { return n.Endpoint == b.endpoint && (covers(n.Object) || covers(n.Via)) }
}
