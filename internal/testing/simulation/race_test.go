//go:build race

package simulation

// The race detector makes a seed about five times slower.
const defaultSeedCount = 25
