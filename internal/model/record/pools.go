package record

// PoolSize is the last valid value of an operator's pools/<name>/size. It applies while that key is invalid.
type PoolSize struct {
	Format
	Size int `json:"size"`
}

// WaitingForPool follows WaitingForPermit in the Run.Waiting of a run that is queued for a pool.
const WaitingForPool = " in pool "

// GetPool returns Modes.Pool without parsing the other modes.
func (s *Settings) GetPool() string { return s.Annotations[annotationPool] }
