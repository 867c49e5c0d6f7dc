//go:build !linux

package processlock

func readFileID(string) string { return "" }
