package record

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// FormatPageName returns a name that sorts by write time. It ends in the page's result count and size, so that the leader can trim with
// a keys-only read.
func FormatPageName(written time.Time, lease, number int64, results, bytes int) string {
	return fmt.Sprintf("%013d-%x-%09d-%d-%d", written.UnixMilli(), lease, number, results, bytes)
}

// PageMetadata is the fields of a page's name.
type PageMetadata struct {
	Written        Time
	Results, Bytes int64
}

// ParsePageName parses the last segment of a page's key, and reports whether it is well-formed.
func ParsePageName(name string) (PageMetadata, bool) {
	fields := strings.Split(name, "-")
	if len(fields) != 5 {
		return PageMetadata{}, false
	}
	written, err0 := strconv.ParseInt(fields[0], 10, 64)
	results, err1 := strconv.ParseInt(fields[3], 10, 64)
	bytes, err2 := strconv.ParseInt(fields[4], 10, 64)
	return PageMetadata{Time(written), results, bytes}, err0 == nil && err1 == nil && err2 == nil
}
