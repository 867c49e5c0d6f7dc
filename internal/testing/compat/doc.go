// Package compat tests this build against the first release, commit 4ef06df: it opens fixtures that
// the release stored, and runs beside processes that are built from that commit.
// testdata/README.md describes how to capture the fixtures.
package compat
