package content

import (
	"strings"

	"github.com/cistern-fs/cistern/internal/diskcache"
)

// pinName tells a name from its namesakes in other buckets and services.
func (src *Source) pinName(name string) string { return src.endpoint + "\x00" + src.name + "/" + name }

// ownerMark ends the owner that may lead a pin's name. No endpoint has one.
const ownerMark = "\x01"

// AddTo adds the pin that keeps this generation of the object in the disk cache. Each owner has its own pins, and "" is all users together.
func (o *Object) AddTo(pins diskcache.Pins, owner string) {
	if owner != "" {
		owner += ownerMark
	}
	if o.cacheable {
		pins[owner+o.Source.pinName(o.Name)] = o.key
	}
}

// SplitPin returns the owner of a pin, and the rest of its name.
func SplitPin(pin string) (owner, rest string) {
	lead, _, _ := strings.Cut(pin, "\x00")
	owner, _, owned := strings.Cut(lead, ownerMark)
	if !owned {
		return "", pin
	}
	return owner, pin[len(owner)+len(ownerMark):]
}

// IsPinned reports whether this generation has a pin.
func (o *Object) IsPinned() bool { return o.cacheable && o.disk().IsPinned(o.key) }

// PinsUnder returns a test for the pins of the object path, or of those in the directory path.
func (src *Source) PinsUnder(path string) func(pin string) bool {
	file := strings.TrimSuffix(src.pinName(path), "/")
	return func(pin string) bool {
		_, name := SplitPin(pin)
		return name == file || strings.HasPrefix(name, file+"/")
	}
}
