package content

import (
	"strings"

	"github.com/cistern-fs/cistern/internal/diskcache"
)

// pinName tells a name from its namesakes in other buckets and services.
func (src *Source) pinName(name string) string { return src.endpoint + "\x00" + src.name + "/" + name }

// AddTo adds the pin that keeps this generation of the object in the disk cache.
func (o *Object) AddTo(pins diskcache.Pins) {
	if o.cacheable {
		pins[o.Source.pinName(o.Name)] = o.key
	}
}

// IsPinned reports whether this generation has a pin.
func (o *Object) IsPinned() bool { return o.cacheable && o.disk().IsPinned(o.key) }

// PinsUnder returns a test for the pins of the object path, or of those in the directory path.
func (src *Source) PinsUnder(path string) func(pin string) bool {
	file := strings.TrimSuffix(src.pinName(path), "/")
	return func(pin string) bool { return pin == file || strings.HasPrefix(pin, file+"/") }
}
