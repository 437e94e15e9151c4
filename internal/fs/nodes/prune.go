package nodes

import (
	"cmp"
	"slices"
)

const (
	// A node takes this much memory besides its name, including its slot and its place in its parent's map.
	fileBytes = 168
	dirBytes  = fileBytes + 512
	// sparedRounds keeps nodes that are in use from filling every round.
	sparedRounds = 16
)

func (n *Node) bytes() int64 {
	if n.dir != nil {
		return dirBytes + int64(len(n.name))
	}
	return fileBytes + int64(len(n.name))
}

func (t *Table) checkSize() {
	if t.bytes.Load() > t.opts.MaxBytes {
		select {
		case t.tooLarge <- struct{}{}:
		default:
		}
	}
}

func (t *Table) farTooLarge() bool { return t.bytes.Load()/2 > t.opts.MaxBytes }

// TooLarge receives when the nodes have outgrown their limit.
func (t *Table) TooLarge() <-chan struct{} { return t.tooLarge }

// Victim is a node that the kernel is asked to forget, if nobody is using it.
type Victim struct {
	ID, Parent ID
	Name       string
	IsDir      bool
}

// Victims returns enough of the oldest nodes to get an eighth under the limit, or none if the table is within it. Large files
// that have been read come last, since the kernel drops their pages with them.
func (t *Table) Victims() []Victim {
	type candidate struct {
		rank ID
		node *Node
	}
	var candidates []candidate
	t.mu.Lock()
	if t.bytes.Load() > t.opts.MaxBytes {
		candidates = make([]candidate, 0, t.slots.len())
		t.slots.each(func(n *Node) {
			switch {
			case n.spared > 0:
				n.spared--
			case n.parent() == nil, n.dir != nil && len(n.dir.children) > 0, t.drafts[n] != nil:
			case n.object.Load() != nil:
				candidates = append(candidates, candidate{n.id>>1 | 1<<63, n})
			default:
				candidates = append(candidates, candidate{n.id >> 1, n})
			}
		})
	}
	t.mu.Unlock()
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.rank, b.rank) })

	t.mu.Lock()
	defer t.mu.Unlock()
	var victims []Victim
	excess := t.bytes.Load() - (t.opts.MaxBytes - t.opts.MaxBytes/8)
	for i := 0; i < len(candidates) && excess > 0; i++ {
		n := candidates[i].node
		n.spared = sparedRounds
		excess -= n.bytes()
		victims = append(victims, Victim{ID: n.id, Parent: n.parent().id, Name: n.name, IsDir: n.dir != nil})
	}
	return victims
}
