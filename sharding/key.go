package sharding

import (
	"hash/crc32"
	"unsafe"
)

// FindItem returns the item of key among count items: the key's CRC-32 (IEEE) modulo count. It does not allocate.
func FindItem(key string, count int) int {
	// []byte(key) would escape to the heap. The checksum only reads its argument.
	return int(crc32.ChecksumIEEE(unsafe.Slice(unsafe.StringData(key), len(key))) % uint32(max(count, 1)))
}
