// Package backup copies a namespace to a file, and from a file into any etcd.
//
// Records refer to etcd's revisions, which a restore cannot choose. So the file has the keys in the order of their
// revisions, and lists each revision that matters. A restore ends a transaction at each of those, and replaces the
// references with the new revisions. Timers are too many to sort, so they are stored in a form that needs no order.
package backup

import (
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/shardjob/shardjob/internal/model/record"
)

const formatName = "shardjob-backup"

// Summary describes a backup.
type Summary struct {
	Namespace string      `json:"namespace"`
	Created   record.Time `json:"created"`
	KeyCount  int64       `json:"keys"`
	Bytes     int64       `json:"bytes"`
}

// A file is gzip of JSON lines: a header, and then entries.
type header struct {
	Format    string      `json:"format"`
	Version   int         `json:"v"`
	Namespace string      `json:"namespace"`
	Created   record.Time `json:"created"`
	// MaxToken is at least every fencing token that had been issued.
	MaxToken int64 `json:"max_token"`
	// Boundaries is the sorted revisions that must stay distinct from all others.
	Boundaries []int64 `json:"boundaries"`
}

// entry is one key, without the namespace's prefix. The last entry has only IsEnd.
type entry struct {
	Key   record.Bytes `json:"k,omitzero"`
	Value record.Bytes `json:"v,omitzero"`
	// Rev is zero for a key whose order does not matter. Those follow all others.
	Rev   int64 `json:"r,omitzero"`
	IsEnd bool  `json:"end,omitzero"`
}

func (s *Summary) add(e *entry) {
	s.KeyCount, s.Bytes = s.KeyCount+1, s.Bytes+int64(len(e.Key)+len(e.Value))
}

// HasHeader reports whether file starts as a backup does.
func HasHeader(file io.Reader) bool {
	hasHeader := false
	_, _ = readFile(file, func(*header) { hasHeader = true }, func(*entry) error { return io.EOF }) // only the header matters
	return hasHeader
}

// readFile calls begin with the header, and then visit with each entry. It returns nil only for a complete file whose
// checksum is correct.
func readFile(file io.Reader, begin func(*header), visit func(*entry) error) (summary Summary, err error) {
	var head header
	var decoder *json.Decoder
	content, err := gzip.NewReader(file)
	if err == nil {
		decoder = json.NewDecoder(content)
		err = decoder.Decode(&head)
	}
	switch {
	case err != nil:
		return summary, fmt.Errorf("the file is not a backup, or is truncated: %w", err)
	case head.Format != formatName:
		return summary, errors.New("the file is not a backup of Shardjob")
	case head.Version != record.Version:
		return summary, fmt.Errorf("the backup has format version %d, and this release reads %d", head.Version, record.Version)
	}
	begin(&head)
	for summary = (Summary{Namespace: head.Namespace, Created: head.Created}); ; {
		var e entry
		err := decoder.Decode(&e)
		if err == nil && e.IsEnd {
			if _, err = io.Copy(io.Discard, content); err == nil { // gzip verifies its checksum at the end
				return summary, nil
			}
		}
		if err != nil {
			return summary, fmt.Errorf("the backup is truncated or damaged after %d keys: %w", summary.KeyCount, err)
		}
		if err := visit(&e); err != nil {
			return summary, err
		}
		summary.add(&e)
	}
}
