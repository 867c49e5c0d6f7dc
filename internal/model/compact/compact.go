// Package compact provides a map that stores its first entry inline. A built-in map allocates eight slots, which
// would be most of the memory of an idle job.
package compact

import (
	"encoding/json"
	"maps"
)

// Map is empty as its zero value. Copy it with Clone, unless no copy is changed afterwards.
type Map[K comparable, V any] struct {
	key       K
	value     V
	hasInline bool // key and value are an entry
	overflow  map[K]V
}

// From returns a map with the given entries.
func From[K comparable, V any](entries map[K]V) (m Map[K, V]) {
	for key, value := range entries {
		m.Put(key, value)
	}
	return m
}

// Get returns a key's value, or the zero value.
func (m *Map[K, V]) Get(key K) V {
	value, _ := m.Lookup(key)
	return value
}

// Lookup returns a key's value, and whether it has one.
func (m *Map[K, V]) Lookup(key K) (V, bool) {
	if m.hasInline && m.key == key {
		return m.value, true
	}
	value, found := m.overflow[key]
	return value, found
}

// Put sets a key's value.
func (m *Map[K, V]) Put(key K, value V) {
	switch {
	case m.hasInline && m.key == key || m.Len() == 0:
		m.key, m.value, m.hasInline = key, value, true
	case m.overflow == nil:
		m.overflow = map[K]V{key: value}
	default:
		m.overflow[key] = value
	}
}

// Delete removes a key, if it is there.
func (m *Map[K, V]) Delete(key K) {
	if m.hasInline && m.key == key {
		*m = Map[K, V]{overflow: m.overflow}
	} else {
		delete(m.overflow, key)
	}
	if len(m.overflow) == 0 {
		m.overflow = nil
	}
}

// Len returns the number of entries.
func (m *Map[K, V]) Len() int {
	if m.hasInline {
		return 1 + len(m.overflow)
	}
	return len(m.overflow)
}

// All yields the entries in unspecified order. The caller may delete entries during iteration.
func (m *Map[K, V]) All(yield func(K, V) bool) {
	if !m.hasInline || yield(m.key, m.value) {
		maps.All(m.overflow)(yield)
	}
}

// Clone returns an independent copy.
func (m *Map[K, V]) Clone() Map[K, V] {
	return Map[K, V]{m.key, m.value, m.hasInline, maps.Clone(m.overflow)}
}

// MarshalJSON encodes m like a built-in map.
func (m *Map[K, V]) MarshalJSON() ([]byte, error) { return json.Marshal(maps.Collect(m.All)) }

// UnmarshalJSON implements json.Unmarshaler.
func (m *Map[K, V]) UnmarshalJSON(data []byte) error {
	var entries map[K]V
	err := json.Unmarshal(data, &entries)
	*m = From(entries)
	return err
}
