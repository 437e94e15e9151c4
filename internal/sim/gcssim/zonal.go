package gcssim

import "net/http"

// summary is the size and checksum of some content.
type summary struct {
	size int64
	crc  uint32
}

// writer is one stream that appends to an object.
type writer struct{ generation int64 }

// PutUnfinalized is Put for an object that can be added to.
func (b *Bucket) PutUnfinalized(name string, data []byte) *Object {
	return b.PutObject(Object{Name: name, Unfinalized: true}, data)
}

// Append takes an unfinalized object over and adds to it, as another client would.
func (b *Bucket) Append(name string, data []byte) *Object {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.extend(b.objects.values[name], new(writer), data)
}

// Finalize ends the growth of an object, as another client would.
func (b *Bucket) Finalize(name string) *Object {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.finalize(b.objects.values[name])
}

// extend requires b.mu.
func (b *Bucket) extend(live *Object, by *writer, pieces ...[]byte) *Object {
	o := *live
	for _, piece := range pieces {
		o.grow(piece)
	}
	if o.Size > live.Size {
		o.earlier = summary{live.Size, live.CRC32C}
	}
	o.writer = by
	b.objects.set(o.Name, &o)
	return &o
}

// finalize requires b.mu.
func (b *Bucket) finalize(live *Object) *Object {
	o := *live
	o.Unfinalized, o.writer = false, nil
	if b.FinalizingRenumbers {
		return b.commit(&o)
	}
	b.objects.set(o.Name, &o)
	return &o
}

// stated returns o as the bucket describes it, which is not for reading.
func (b *Bucket) stated(o *Object) *Object {
	if !b.SizesLag || !o.Unfinalized {
		return o
	}
	lagging := *o
	lagging.Size, lagging.CRC32C = o.earlier.size, o.earlier.crc
	return &lagging
}

// unlessZonal returns a handler that runs handle in any other bucket.
func (c *call) unlessZonal(handle func()) func() {
	return func() {
		if c.bucket.Zonal {
			c.fail(http.StatusBadRequest, "This operation is not supported in zonal buckets.")
			return
		}
		handle()
	}
}
