// Package wake provides a coalescing notification channel.
package wake

// Signal is readable from a Send until the next receive. Sends coalesce, and never block.
type Signal chan struct{}

// New returns a Signal with no pending notification.
func New() Signal { return make(Signal, 1) }

// Send notifies the receiver.
func (s Signal) Send() {
	select {
	case s <- struct{}{}:
	default:
	}
}
