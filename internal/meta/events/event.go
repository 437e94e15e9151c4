package events

import (
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Event says that an object's name may stand for something else now. Messages come late, twice and
// out of order, so it is a reason to ask the bucket and never an answer.
type Event struct {
	Bucket, Object string
	// Written is the version that the change made, or 0. By it a mount knows its own writes.
	Written bucket.VersionID
	// Removed means that the name may be gone, and with it directories that nothing else implies.
	Removed bool
}

// parse reads the attributes of a notification, and so needs no payload. Of an event type that it
// does not know, it assumes the most.
func parse(attributes map[string]string) (e Event, ok bool) {
	e = Event{Bucket: attributes["bucketId"], Object: attributes["objectId"]}
	if e.Bucket == "" || e.Object == "" || len(e.Object) > bucket.MaxNameBytes || !utf8.ValidString(e.Object) || strings.Contains(e.Object, "\x00") {
		return Event{}, false
	}
	switch attributes["eventType"] {
	case "OBJECT_FINALIZE":
		e.Written = versionIn(attributes["objectGeneration"])
	case "OBJECT_METADATA_UPDATE", "OBJECT_INITIALIZE":
	case "OBJECT_DELETE", "OBJECT_ARCHIVE":
		e.Written = versionIn(attributes["overwrittenByGeneration"])
		e.Removed = e.Written == 0
	default:
		e.Removed = true
	}
	return e, true
}

func versionIn(text string) bucket.VersionID {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0
	}
	return bucket.VersionID(max(n, 0))
}
