package content

// Proven reports whether this mount has shown its right to read the bucket.
func (src *Source) Proven() bool { return src.proven.Load() }

// AssumeProven is for a mount whose earlier server has shown that right, with the same credentials.
func (src *Source) AssumeProven() { src.proven.Store(true) }
