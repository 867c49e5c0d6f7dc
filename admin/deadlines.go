package admin

import "time"

// MissedDeadline is a fire that had not succeeded by its job's deadline.
type MissedDeadline struct {
	FireTime time.Time `json:"fire_time"`
	Deadline time.Time `json:"deadline"`
	// Request is the trigger that created the fire, which can be one of the job's workflow or upstream job. It is empty
	// for a scheduled fire.
	Request string `json:"request,omitzero"`
	// State is the fire's state now. It is Pending if the fire is unassigned, and Succeeded if it succeeded late.
	State State `json:"state"`
	// Why explains State. It can contain any text that a handler returned.
	Why string `json:"why"`
}

// IsResolved reports whether the fire has succeeded since its deadline.
func (m *MissedDeadline) IsResolved() bool { return m.State == Succeeded }
