package admin

import (
	"strings"
	"time"

	"github.com/shardjob/shardjob/internal/human"
)

// ConvertTimes rewrites the times in sentence, such as s.Why, to zone. A handler's error in it stays unchanged.
func (s *Status) ConvertTimes(sentence string, zone *time.Location) string {
	end := len(sentence)
	exclude := func(errorText string) {
		if index := strings.Index(sentence[:end], ": "+errorText); errorText != "" && index >= 0 {
			end = index
		}
	}
	for i := range s.Items {
		if failure := s.Items[i].LastFailure; failure != nil {
			exclude(failure.Message)
		}
		for _, run := range s.Items[i].Open {
			if run.State != Waiting {
				exclude(run.Message)
			}
		}
	}
	return human.ConvertTimes(sentence[:end], zone) + sentence[end:]
}
