package volume

import (
	"context"
	"sync/atomic"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Record is what the mount's next server needs to attach a bucket that may be out of reach.
type Record struct {
	Name         string
	Capabilities bucket.Capabilities
	Snapshot     string
	Identity     string
}

// Records returns every attached volume.
func (s *Set) Records() (saved []Record) {
	for name, v := range s.Attached() {
		saved = append(saved, Record{Name: name, Capabilities: v.Capabilities, Snapshot: v.Snapshot, Identity: v.Content.Identity})
	}
	return saved
}

// Restore attaches an earlier server's volumes to an empty Set.
func (s *Set) Restore(ctx context.Context, saved []Record) error {
	for _, earlier := range saved {
		v, err := s.attach(ctx, earlier.Name, &earlier)
		if err != nil {
			return err
		}
		s.mu.Lock()
		s.attached[earlier.Name] = v
		s.count.Add(1)
		s.mu.Unlock()
	}
	return nil
}

// State is what was saved last. It takes no lock, since every reply waits for Matches.
type State struct{ saved atomic.Pointer[[]Record] }

// Set takes a result of Set.Save.
func (st *State) Set(saved []Record) { st.saved.Store(&saved) }

// Matches reports whether s has nothing new to save.
func (st *State) Matches(s *Set) bool {
	saved := st.saved.Load()
	return saved != nil && len(*saved) == int(s.count.Load())
}
