package record

import "time"

// Loads is a partition of one instance's load samples.
type Loads struct {
	Format
	Jobs []JobLoads `json:"jobs"`
}

// JobLoads has the newest load sample of each item of one job that an instance holds. Its slices are parallel.
type JobLoads struct {
	Job   string `json:"job"`
	Epoch int64  `json:"epoch"`
	// Reported is set if the handler reported the loads. Otherwise they are the seconds that one call of it took.
	Reported bool      `json:"reported,omitzero"`
	Items    []int     `json:"items"`
	Loads    []float32 `json:"loads"`
	// Windows numbers the interval over which each load is the mean, so that a reader counts no sample twice.
	Windows []int64 `json:"windows"`
}

// GetLoadInterval returns how often the samples of itemCount items are written or read. It grows with itemCount, to
// keep the traffic of each instance near 10 kB/s.
func GetLoadInterval(itemCount int) time.Duration {
	return max(5*time.Second, time.Duration(itemCount)*2*time.Millisecond)
}
