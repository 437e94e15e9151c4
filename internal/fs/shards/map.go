package shards

import "maps"

// Map is safe for concurrent use, and its zero value is empty. Unlike sync.Map, it allocates nothing for each entry.
// Its locks are held across no call but that of Update's function, so it can be used under any other lock.
type Map[K ~uint64, V any] struct{ set Set[map[K]V] }

// Get returns the value of a key.
func (m *Map[K, V]) Get(key K) (value V, found bool) {
	shard := m.set.Of(uint64(key))
	shard.RLock()
	defer shard.RUnlock()
	value, found = shard.State[key]
	return value, found
}

// Has reports whether a key has a value.
func (m *Map[K, V]) Has(key K) bool {
	_, found := m.Get(key)
	return found
}

// Update replaces the value of a key, or the zero value, with what change returns. Unless keep is true, it deletes the key.
func (m *Map[K, V]) Update(key K, change func(V) (_ V, keep bool)) {
	shard := m.set.Of(uint64(key))
	shard.Lock()
	defer shard.Unlock()
	value, keep := change(shard.State[key])
	switch {
	case !keep:
		delete(shard.State, key)
	case shard.State == nil:
		shard.State = map[K]V{key: value}
	default:
		shard.State[key] = value
	}
}

// Set gives a key a value.
func (m *Map[K, V]) Set(key K, value V) { m.Update(key, func(V) (V, bool) { return value, true }) }

// Delete removes a key, if it is there.
func (m *Map[K, V]) Delete(key K) { m.Update(key, func(old V) (V, bool) { return old, false }) }

// Clone returns the entries as a plain map. It may miss the changes that are made meanwhile.
func (m *Map[K, V]) Clone() map[K]V {
	all := map[K]V{}
	for shard := range m.set.All() {
		shard.RLock()
		maps.Copy(all, shard.State)
		shard.RUnlock()
	}
	return all
}
