package bucket

// Version names the content of one generation of an object. Generation 0 is no object.
type Version struct {
	Generation int64 // unique, but not ordered
	Size       int64
	CRC32C     uint32
	// HasCRC32C is false in a listing of objects under a customer-managed key, though a Stat has
	// their checksums, and always false under a customer-supplied key.
	HasCRC32C bool
	// Unfinalized marks an object of a zonal bucket that may still grow under its generation. Its
	// first Size bytes never change, and it has no checksum that can be relied on.
	Unfinalized bool
}

// Covers reports whether v is the generation that was seen, and has every byte that it had then.
func (v Version) Covers(seen Version) bool {
	return v.Generation == seen.Generation && v.Size >= seen.Size
}

// Content is the size and checksum of v.
func (v Version) Content() Content { return Content{Size: v.Size, CRC32C: v.CRC32C} }

// Holds reports whether v is known to have the content c.
func (v Version) Holds(c Content) bool { return v.HasCRC32C && v.Content() == c }

// Merge returns v, with what an earlier sight of the same generation knew better: a checksum that a
// listing left out, or a size that the service's figure lags behind.
func (v Version) Merge(earlier Version) Version {
	if earlier.Covers(v) && (earlier.Size > v.Size && v.Unfinalized || earlier.Size == v.Size && earlier.HasCRC32C && !v.HasCRC32C) {
		return earlier
	}
	return v
}

// Becomes returns what v is after a move or an edit that had this result. Only a Stat tells of growth.
func (v Version) Becomes(result Version) Version {
	v.Generation = result.Generation
	if v.Unfinalized && v.Size != result.Size {
		return v
	}
	return result.Merge(v)
}

// Write is a change whose reply may be lost.
type Write struct {
	Target
	Result Version // without a generation, which the service chooses
}

// WriteOf describes the writing of c to t.
func WriteOf(t Target, c Content) Write {
	return Write{Target: t, Result: Version{Size: c.Size, CRC32C: c.CRC32C, HasCRC32C: true}}
}

// Landed reports whether live, which may be nil, is the object that w made. Equal bytes alone do not
// show that, so each writer puts the time in its metadata, to the nanosecond.
func (w Write) Landed(live *Object) bool {
	if live == nil || live.Generation == w.IfGeneration || live.Size != w.Result.Size {
		return false
	}
	if w.Result.HasCRC32C && !live.Unfinalized && !live.Holds(w.Result.Content()) {
		return false
	}
	for key, want := range w.Metadata {
		got, present := live.Metadata[key]
		if !present || got != want {
			return false
		}
	}
	return true
}
