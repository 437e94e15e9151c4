package journal

import (
	"encoding/binary"
	"sync"
)

// Brief is a record that lists its own fields, which is many times faster than gob. Changing that list needs a new format.
type Brief interface {
	// Code passes each field to a function of this file. So one method both encodes and decodes, and the two cannot disagree.
	Code(*Codec)
}

// Codec either encodes the fields that it is given, or decodes into them. Those must then start as zero values.
type Codec struct {
	data     []byte // It holds what has been encoded, or what is left to decode.
	decoding bool
	damaged  bool
}

var encoders = sync.Pool{New: func() any { return new(Codec) }}

// encode returns a Codec that the caller releases.
func encode(record Brief) *Codec {
	c := encoders.Get().(*Codec)
	record.Code(c)
	return c
}

func (c *Codec) release() {
	c.data = c.data[:0]
	encoders.Put(c)
}

// finish returns an error unless the record has been decoded exactly.
func (c *Codec) finish() error {
	if c.damaged || len(c.data) > 0 {
		return errDamaged
	}
	return nil
}

// Int codes an integer. A small one takes one byte.
func Int[T ~int | ~int32 | ~int64 | ~uint8 | ~uint32 | ~uint64](c *Codec, field *T) {
	if c.decoding {
		*field = T(c.decodeInt())
	} else {
		c.data = binary.AppendUvarint(c.data, uint64(*field))
	}
}

func (c *Codec) decodeInt() uint64 {
	value, size := binary.Uvarint(c.data)
	if size <= 0 {
		c.damaged = true
		return 0
	}
	c.data = c.data[size:]
	return value
}

// codeLength codes the number of items that follow, each of which takes at least a byte. It returns the number to use.
func codeLength(c *Codec, length int) int {
	Int(c, &length)
	if c.decoding && (length < 0 || length > len(c.data)) {
		c.damaged = true
		return 0
	}
	return length
}

// Bool codes a flag.
func Bool(c *Codec, field *bool) {
	switch {
	case c.decoding:
		*field = c.decodeInt() != 0
	case *field:
		c.data = append(c.data, 1)
	default:
		c.data = append(c.data, 0)
	}
}

// String codes a string.
func String(c *Codec, field *string) {
	length := codeLength(c, len(*field))
	if c.decoding {
		*field, c.data = string(c.data[:length]), c.data[length:]
	} else {
		c.data = append(c.data, *field...)
	}
}

// Slice codes each item of a slice. An empty slice is decoded as nil.
func Slice[T any](c *Codec, field *[]T, code func(*Codec, *T)) {
	length := codeLength(c, len(*field))
	if c.decoding && length > 0 {
		*field = make([]T, length)
	}
	for i := range *field {
		code(c, &(*field)[i])
	}
}

// Optional codes a value that may be nil.
func Optional[T any](c *Codec, field **T, code func(*Codec, *T)) {
	present := *field != nil
	Bool(c, &present)
	if c.decoding && present {
		*field = new(T)
	}
	if present {
		code(c, *field)
	}
}

// StringMap codes a map. An empty map is decoded as nil.
func StringMap(c *Codec, field *map[string]string) {
	length := codeLength(c, len(*field))
	if !c.decoding {
		for key, value := range *field {
			String(c, &key)
			String(c, &value)
		}
		return
	}
	if length > 0 {
		*field = make(map[string]string, length)
	}
	for range length {
		var key, value string
		String(c, &key)
		String(c, &value)
		(*field)[key] = value
	}
}
