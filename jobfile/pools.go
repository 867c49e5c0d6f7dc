package jobfile

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"github.com/shardjob/shardjob/internal/model/jobconfig"
)

// declarePools adds the section "pools" to the linker, and reports each invalid entry.
func (b *builder) declarePools() {
	for _, name := range slices.Sorted(maps.Keys(b.spec.Pools)) {
		size := b.spec.Pools[name]
		b.pools[name] = size
		if err := jobconfig.CheckPool(name, size); err != nil {
			b.addError("pools."+name, "%v", err)
		} else {
			b.declare(poolDeclaration, name, strconv.Itoa(size), "pools."+name)
		}
	}
}

// checkPoolDeclared reports a key "pool", at path, whose name is in no section "pools".
func (b *builder) checkPoolDeclared(path, name string) {
	switch _, isDeclared := b.pools[name]; {
	case isDeclared || name == "" || b.invalid["pools"]:
	case b.version.isRetained || b.pendingPools[name] != 0:
		b.undeclaredPools[name] = cmp.Or(b.state.Pools[name], b.pendingPools[name])
	default:
		b.rejectValue(path, `pool %.60q is not in the top-level "pools" (declare its size there, as in pools: {%.60[1]s: 3})%s`, name, b.suggestName(name, maps.Keys(b.pools)))
	}
}
