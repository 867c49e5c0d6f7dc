package retention

import "github.com/shardjob/shardjob/registry"

// The external tests start schedulers, which import this package.

var DeleteEvicted = deleteEvicted

func NewInventoryScanner(reg *registry.Registry) *inventoryScanner {
	return &inventoryScanner{reg: reg}
}
