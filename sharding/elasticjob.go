package sharding

import (
	"slices"
	"unicode/utf16"
)

// getInstanceOrder returns the ids in the order in which job's ElasticJob strategy assigns items.
func getInstanceOrder(job *Job, instances []Instance) []string {
	ids := make([]string, len(instances))
	for i, instance := range instances {
		ids[i] = instance.ID
	}
	switch hash := int64(javaHash(job.Name)); job.Placement.Strategy {
	case Odevity:
		if hash%2 == 0 {
			slices.Reverse(ids)
		}
	case RoundRobin, Rotate:
		offset := max(hash, -hash) % int64(len(ids))
		ids = slices.Concat(ids[offset:], ids[:offset])
	}
	return ids
}

// assignBlocks gives each id an equal block of consecutive items, and the remainder to the first ids.
func assignBlocks(owners, ids []string) {
	block := len(owners) / len(ids)
	assignedCount := block * len(ids)
	for item := range assignedCount {
		owners[item] = ids[item/block]
	}
	copy(owners[assignedCount:], ids)
}

// javaHash is Java's String.hashCode.
func javaHash(s string) int32 {
	var hash int32
	for _, unit := range utf16.Encode([]rune(s)) {
		hash = 31*hash + int32(unit)
	}
	return hash
}
