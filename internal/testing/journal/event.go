// Package journal records what handlers did, and checks it against the guarantees. A test then does not depend on what
// Shardjob stores about itself.
//
// A [Recorder] collects the events of one process, in memory or in a file. [Process.Replay] turns them into a [Process].
// [Check] compares a [History] of processes with the schedules, the requests and the ledger, and reports each violation.
// [Attempts] has queries, and shorter checks for tests that inject no fault.
package journal

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/shardjob/shardjob"
)

// EventKind is the type of an Event.
type EventKind string

// The events of an attempt, of a hook that has returned, and of the process.
const (
	Started   EventKind = "start"
	Saved     EventKind = "saved"
	Processed EventKind = "processed"
	Ended     EventKind = "end"

	BeforeFire EventKind = "before_fire" // called at Since
	AfterFire  EventKind = "after_fire"  // called at Since

	Joined       EventKind = "joined" // on a new lease
	LeaseLost    EventKind = "lease_lost"
	Draining     EventKind = "draining"
	DrainExpired EventKind = "drain_expired" // at Since, if that is set
	Stalled      EventKind = "stalled"       // the process was not scheduled from Since
	Alive        EventKind = "alive"         // the attempts that have not ended are still running
)

// Status is how a handler returned. It is empty while the handler runs, and if its process was killed.
type Status string

// The values of Status.
const (
	Succeeded         Status = "succeeded"
	Failed            Status = "failed"             // by an error, a panic or its timeout
	FailedPermanently Status = "failed_permanently" // by ErrPermanent
	Skipped           Status = "skipped"
	Yielded           Status = "yielded"
	Stopped           Status = "stopped"     // by an operator, the overlap policy, or the end of a continuous run
	Interrupted       Status = "interrupted" // by a lost lease or a drain timeout
)

// Event is one entry of a journal.
type Event struct {
	Kind   EventKind `json:"kind"`
	At     time.Time `json:"at"`
	Since  time.Time `json:"since,omitzero"`
	Serial int       `json:"serial,omitzero"` // identifies the attempt within its process

	Call    *Call   `json:"call,omitzero"`
	Saved   int     `json:"saved,omitzero"`
	Records []int64 `json:"records,omitzero"`
	Status  Status  `json:"status,omitzero"`
	Message string  `json:"message,omitzero"` // the text of Cause, for whoever reads a journal file
	Cause   error   `json:"-"`
}

// Call is the arguments of a handler or a hook.
type Call struct {
	Job        string    `json:"job"`
	Item       int       `json:"item"`
	Count      int       `json:"count"`
	Fire       time.Time `json:"fire"`
	Request    string    `json:"request,omitzero"`
	Continuous bool      `json:"continuous,omitzero"`
	RunID      string    `json:"run"`
	Number     int       `json:"attempt"`
	Recovered  bool      `json:"recovered,omitzero"`
	Token      int64     `json:"token"`
	Instance   string    `json:"instance"`
	Parameter  string    `json:"parameter,omitzero"`
	Checkpoint string    `json:"checkpoint,omitzero"`

	// Timer and Version are the id and the payload of a timer.
	Timer   string `json:"timer,omitzero"`
	Version int    `json:"version,omitzero"`
	// Phase is set in a fan-out's own calls, and Task in those of TaskPhase.
	Phase Phase `json:"phase,omitzero"`
	Task  Task  `json:"task,omitzero"`
}

// NewCall returns the arguments of the attempt s.
func NewCall(s *shardjob.Shard) *Call {
	return &Call{
		Job: s.Job, Item: s.Item, Count: s.Count, Fire: s.FireTime, Request: s.Request, Continuous: s.Continuous,
		RunID: s.RunID(), Number: s.Attempt,
		Recovered: s.Recovered, Token: s.Token, Instance: s.Instance, Parameter: s.Parameter, Checkpoint: string(s.Checkpoint()),
	}
}

// ParseCounter returns the decimal number in checkpoint, or zero if it has none. Saved events refer to this number.
func ParseCounter(checkpoint string) int {
	counter, _ := strconv.Atoi(checkpoint)
	return counter
}

// ReadFile returns the events that a Recorder has written to path so far.
func ReadFile(path string) ([]Event, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var events []Event
	for line := range bytes.Lines(text[:bytes.LastIndexByte(text, '\n')+1]) { // the last line may be incomplete
		var event Event
		if err := json.Unmarshal(line, &event); err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, len(events)+1, err)
		}
		events = append(events, event)
	}
	return events, nil
}
