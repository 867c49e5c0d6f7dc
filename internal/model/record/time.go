package record

import "time"

// MaxSkew is the largest tolerated difference between a clock and the majority.
const MaxSkew = 30 * time.Second

// Time is an instant in Unix milliseconds, stored as RFC 3339. Zero means none.
type Time int64

// At converts t; the zero time becomes zero.
func At(t time.Time) Time {
	if t.IsZero() {
		return 0
	}
	return Time(t.UnixMilli())
}

// Time converts t to UTC; zero becomes the zero time.
func (t Time) Time() time.Time {
	if t == 0 {
		return time.Time{}
	}
	return time.UnixMilli(int64(t)).UTC()
}

// Add returns t+d.
func (t Time) Add(d time.Duration) Time { return t + Time(d.Milliseconds()) }

// Sub returns t-u.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t-u) * time.Millisecond }

func (t Time) String() string { return t.Time().Format(time.RFC3339Nano) }

// MarshalText implements encoding.TextMarshaler.
func (t Time) MarshalText() ([]byte, error) { return t.AppendText(nil) }

// AppendText implements encoding.TextAppender, which saves the encoder an allocation.
func (t Time) AppendText(text []byte) ([]byte, error) {
	return t.Time().AppendFormat(text, time.RFC3339Nano), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (t *Time) UnmarshalText(text []byte) error {
	var parsed time.Time
	err := parsed.UnmarshalText(text)
	*t = At(parsed)
	return err
}

// Duration is a time.Duration that is stored as text, such as "1m30s".
type Duration time.Duration

// D returns d as a time.Duration.
func (d Duration) D() time.Duration { return time.Duration(d) }

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.D().String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	*d = Duration(parsed)
	return err
}

// Span is the times after After, up to and including Through.
type Span struct {
	After   Time `json:"after,omitzero"`
	Through Time `json:"through"`
}

// Has reports whether t lies in the span.
func (s Span) Has(t Time) bool { return s.After < t && t <= s.Through }
