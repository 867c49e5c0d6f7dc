//go:build !race

package simulation

const defaultSeedCount = 150
