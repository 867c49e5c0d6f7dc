package record

import (
	"fmt"
	"strconv"
	"strings"
)

// CompactResult encodes the two most frequent results: a run that succeeded on its first attempt, or fires that were
// skipped as misfires.
type CompactResult struct {
	Fire Time
	// EndOffset is the milliseconds from Fire to the result. Elapsed is those from the run's start to its end, or
	// from the first skipped fire to the last.
	EndOffset, Elapsed int64
	Skipped            int64 // how many fires; zero for a run
}

// IsPlainSuccess reports whether r is a scheduled run that succeeded on its first attempt.
func (r *Result) IsPlainSuccess() bool {
	return r.RunStatus == RunStatus{Fire: r.Fire, State: Succeeded, Attempts: 1, Total: r.Total, Member: r.Member, OutOfOrder: r.OutOfOrder}
}

// Compact converts r, and reports whether the conversion is lossless.
func (r *Result) Compact() (CompactResult, bool) {
	b := CompactResult{Fire: r.Fire, EndOffset: int64(r.Ended - r.Fire), Elapsed: int64(r.Ended - r.Started)}
	if r.State == Skipped {
		b.Elapsed, b.Skipped = int64(max(r.Through-r.Fire, 0)), max(r.Fires, 1)
	}
	return b, b.Result(r.Item) == *r
}

// Result is the inverse of Result.Compact.
func (b CompactResult) Result(item int) Result {
	r := Result{Fire: b.Fire, Item: item, Ended: b.Fire + Time(b.EndOffset)}
	if b.Skipped == 0 {
		r.State, r.Attempts, r.Started = Succeeded, 1, r.Ended-Time(b.Elapsed)
		return r
	}
	if r.State, r.Reason = Skipped, ReasonMisfire; b.Skipped > 1 {
		r.Through, r.Fires = b.Fire+Time(b.Elapsed), b.Skipped
	}
	return r
}

// CompactResults is results of one item, oldest first. It is stored as text such as "1798905600000:12:3
// 1000:2009:1000:2". The numbers are each result's fields; Fire is a delta from the previous result, and a zero
// Skipped is omitted.
type CompactResults []CompactResult

// MarshalText implements encoding.TextMarshaler.
func (bs CompactResults) MarshalText() ([]byte, error) { return bs.AppendText(nil) }

// AppendText implements encoding.TextAppender, which saves the encoder an allocation.
func (bs CompactResults) AppendText(text []byte) ([]byte, error) {
	var last Time
	for i, b := range bs {
		if i > 0 {
			text = append(text, ' ')
		}
		text = strconv.AppendInt(text, int64(b.Fire-last), 10)
		text = strconv.AppendInt(append(text, ':'), b.EndOffset, 10)
		text, last = strconv.AppendInt(append(text, ':'), b.Elapsed, 10), b.Fire
		if b.Skipped != 0 {
			text = strconv.AppendInt(append(text, ':'), b.Skipped, 10)
		}
	}
	return text, nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (bs *CompactResults) UnmarshalText(text []byte) error {
	var last Time
	*bs = nil
	for result := range strings.FieldsSeq(string(text)) {
		numbers := make([]int64, 0, 4)
		for field := range strings.SplitSeq(result, ":") {
			number, err := strconv.ParseInt(field, 10, 64)
			if err != nil {
				return err
			}
			numbers = append(numbers, number)
		}
		if len(numbers) < 3 || len(numbers) > 4 {
			return fmt.Errorf("%q is not three or four numbers", TruncateText(result, 40))
		}
		last += Time(numbers[0])
		*bs = append(*bs, CompactResult{last, numbers[1], numbers[2], append(numbers, 0)[3]})
	}
	return nil
}

// BufferedResults is an item's formerly buffered results, as a page stores them.
type BufferedResults struct {
	Item    int            `json:"item"`
	Results CompactResults `json:"results"`
}
