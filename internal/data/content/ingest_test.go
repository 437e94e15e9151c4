package content

import (
	"os"
	"path/filepath"
	"testing"
)

func TestLargeLocalFileBecomesTheEntryWithoutACopy(t *testing.T) {
	for title, damage := range map[string]int{"intact": 0, "damaged": 1} {
		t.Run(title, func(t *testing.T) {
			inWorld(t, func(w *world) {
				f, path := w.put("f", largeSize), filepath.Join(w.TempDir(), "spool")
				w.ok(os.WriteFile(path, noiseBytes()[w.stored+damage:][:largeSize], 0o600))
				local, err := os.Open(path)
				w.ok(err)
				f.Ingest(local)
				settle()
				f.readAll()
				w.downloaded(int64(damage * largeSize))
				held, err := f.Hold(w.Context())
				w.ok(err)
				defer held.Close()
				entry, _ := held.Stat()
				spool, _ := os.Stat(path)
				if same := os.SameFile(entry, spool); same != (damage == 0) {
					w.Errorf("the entry is the local file: %v", same)
				}
			})
		})
	}
}
