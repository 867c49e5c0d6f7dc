//go:build !unix

package history

func formatInode(string) string { return "" }
