package record

// EndCause is why an instance ended its session.
type EndCause string

// The causes that an instance reports. One that crashes reports none.
const (
	EndStopped   EndCause = "stopped"
	EndShutdown  EndCause = "shutdown"
	EndLeaseLost EndCause = "lease_lost"
)

// Session is an instance on one lease. The instance writes it with its live record, but not on the lease, so it
// describes the departure even if no other instance observes that.
type Session struct {
	Format
	Host     string `json:"host"`
	PID      int    `json:"pid"`
	Started  Time   `json:"started"` // of the process
	Joined   Time   `json:"joined"`
	LastSeen Time   `json:"last_seen"`
	Draining bool   `json:"draining,omitzero"`
	// Cause is set by the last write, and Message explains EndLeaseLost.
	Cause   EndCause `json:"cause,omitzero"`
	Message string   `json:"message,omitzero"`
}

// Limits of Moves.Examples, and of each one's Items in bytes.
const maxMoveExamples, maxMoveItemsBytes = 20, 120

// Moves is where the items of a draining or departed instance were assigned next.
type Moves struct {
	Format
	// First is the time of the first reassignment.
	First Time `json:"first"`
	// Counts has the number of items by their next instance.
	Counts map[string]int `json:"counts"`
	// Examples has the first moves.
	Examples []Move `json:"examples"`
}

// Move is the items of one job that went to one instance.
type Move struct {
	Job string `json:"job"`
	// Items is a list such as "0,5-7", which may be truncated.
	Items string `json:"items"`
	Count int    `json:"count"`
	To    string `json:"to"`
}

// NewMove returns the move of items, which are sorted.
func NewMove(job string, items Items, to string) Move {
	return Move{Job: job, Items: TruncateText(items.String(), maxMoveItemsBytes), Count: len(items), To: to}
}

// Add counts move, and keeps it if Examples has capacity.
func (m *Moves) Add(move Move) {
	if m.Counts == nil {
		m.Counts = map[string]int{}
	}
	if m.Counts[move.To] += move.Count; len(m.Examples) < maxMoveExamples {
		m.Examples = append(m.Examples, move)
	}
}
