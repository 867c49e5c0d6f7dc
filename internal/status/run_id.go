package status

import "strings"

// IsSameRun reports whether two run ids of one job name the same run. It ignores the job's name, which in the id of a
// run from before a rename is the former one.
func IsSameRun(a, b string) bool {
	_, a, _ = strings.Cut(a, ":")
	_, b, _ = strings.Cut(b, ":")
	return a == b
}
