// Package storageproto makes and reads the messages of Cloud Storage's gRPC API, by the names of their fields.
//
// Google's client keeps its generated types internal, and a second copy of them would collide with
// those in the protobuf registry. So this package uses the registered ones. A name that the API lacks panics.
package storageproto

import (
	"iter"
	"time"

	_ "cloud.google.com/go/storage" // registers the messages
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

const (
	// Service starts the full name of each method.
	Service = "/google.storage.v2.Storage/"
	// Buckets starts the resource name of each bucket.
	Buckets = "projects/_/buckets/"
)

// Message is one message. A field that is not set reads as zero, as do the fields of such a field.
type Message struct{ m protoreflect.Message }

// New returns an empty message of a type such as "GetObjectRequest".
func New(name string) Message {
	kind, err := protoregistry.GlobalTypes.FindMessageByName(protoreflect.FullName("google.storage.v2." + name))
	if err != nil {
		panic("storageproto: no message " + name)
	}
	return Message{kind.New()}
}

// Blank returns an empty message of the same type.
func (m Message) Blank() Message { return Message{m.m.New()} }

// Proto returns the message as gRPC takes it.
func (m Message) Proto() proto.Message { return m.m.Interface() }

func (m Message) field(name string) protoreflect.FieldDescriptor {
	field := m.m.Descriptor().Fields().ByName(protoreflect.Name(name))
	if field == nil {
		panic("storageproto: no field " + name + " in " + string(m.m.Descriptor().Name()))
	}
	return field
}

func (m Message) get(name string) protoreflect.Value { return m.m.Get(m.field(name)) }

func (m Message) set(name string, v protoreflect.Value) Message {
	m.m.Set(m.field(name), v)
	return m
}

// Has reports whether a field is set.
func (m Message) Has(name string) bool { return m.m.Has(m.field(name)) }

// Text returns a string field.
func (m Message) Text(name string) string { return m.get(name).String() }

// SetText returns m, as do the other setters.
func (m Message) SetText(name, v string) Message { return m.set(name, protoreflect.ValueOfString(v)) }

// Bool returns a bool field.
func (m Message) Bool(name string) bool { return m.get(name).Bool() }

// SetBool sets a bool field.
func (m Message) SetBool(name string, v bool) Message {
	return m.set(name, protoreflect.ValueOfBool(v))
}

// Bytes returns a bytes field, without copying it.
func (m Message) Bytes(name string) []byte { return m.get(name).Bytes() }

// SetBytes sets a bytes field, without copying v.
func (m Message) SetBytes(name string, v []byte) Message {
	return m.set(name, protoreflect.ValueOfBytes(v))
}

// Int returns a signed field of either width.
func (m Message) Int(name string) int64 { return m.get(name).Int() }

// SetInt sets a signed field of either width.
func (m Message) SetInt(name string, v int64) Message {
	if m.field(name).Kind() == protoreflect.Int32Kind {
		return m.set(name, protoreflect.ValueOfInt32(int32(v)))
	}
	return m.set(name, protoreflect.ValueOfInt64(v))
}

// CRC32C returns the field of that name, and whether it is set.
func (m Message) CRC32C() (sum uint32, known bool) {
	return uint32(m.get("crc32c").Uint()), m.Has("crc32c")
}

// SetCRC32C sets the field of that name.
func (m Message) SetCRC32C(sum uint32) Message {
	return m.set("crc32c", protoreflect.ValueOfUint32(sum))
}

// Time returns a timestamp field in UTC, or the zero time.
func (m Message) Time(name string) time.Time {
	if !m.Has(name) {
		return time.Time{}
	}
	stamp := m.Child(name)
	return time.Unix(stamp.Int("seconds"), stamp.Int("nanos")).UTC()
}

// SetTime sets a timestamp field, unless v is zero.
func (m Message) SetTime(name string, v time.Time) Message {
	if !v.IsZero() {
		m.Edit(name).SetInt("seconds", v.Unix()).SetInt("nanos", int64(v.Nanosecond()))
	}
	return m
}

// Child returns a message field for reading.
func (m Message) Child(name string) Message { return Message{m.get(name).Message()} }

// Edit returns a message field for changing, which sets it.
func (m Message) Edit(name string) Message { return Message{m.m.Mutable(m.field(name)).Message()} }

// Children yields a repeated message field.
func (m Message) Children(name string) iter.Seq[Message] {
	return func(yield func(Message) bool) {
		list := m.get(name).List()
		for i := range list.Len() {
			if !yield(Message{list.Get(i).Message()}) {
				return
			}
		}
	}
}

// Add returns a new last element of a repeated message field.
func (m Message) Add(name string) Message {
	return Message{m.m.Mutable(m.field(name)).List().AppendMutable().Message()}
}

// Texts returns a repeated string field.
func (m Message) Texts(name string) (texts []string) {
	list := m.get(name).List()
	for i := range list.Len() {
		texts = append(texts, list.Get(i).String())
	}
	return texts
}

// AddTexts adds to a repeated string field.
func (m Message) AddTexts(name string, texts ...string) Message {
	list := m.m.Mutable(m.field(name)).List()
	for _, text := range texts {
		list.Append(protoreflect.ValueOfString(text))
	}
	return m
}

// Map returns a map of strings, or nil if it is empty.
func (m Message) Map(name string) map[string]string {
	entries := m.get(name).Map()
	if entries.Len() == 0 {
		return nil
	}
	copied := make(map[string]string, entries.Len())
	entries.Range(func(key protoreflect.MapKey, value protoreflect.Value) bool {
		copied[key.String()] = value.String()
		return true
	})
	return copied
}

// SetMap adds to a map of strings.
func (m Message) SetMap(name string, v map[string]string) Message {
	for key, value := range v {
		m.m.Mutable(m.field(name)).Map().Set(protoreflect.ValueOfString(key).MapKey(), protoreflect.ValueOfString(value))
	}
	return m
}
