package workflowstore

import (
	"testing"

	"github.com/shardjob/shardjob/internal/model/record"
)

func checkReencoding[R record.Record](t *testing.T, want string) {
	t.Helper()
	decoded, err := record.Decode[R]([]byte(want))
	if err != nil {
		t.Fatal(err)
	}
	if got := record.Encode(decoded); got != want {
		t.Errorf("re-encoded %T:\n got %s\nwant %s", decoded, got, want)
	}
}

func TestUnknownMembersAreEncodedAgain(t *testing.T) {
	const fire, unknown = `"fire":"2027-01-07T12:00:00Z"`, `"future":{"text":"<\u2028","number":12345678901234567890},"flag":true`
	checkReencoding[Head](t, `{"v":1,`+fire+`,"epoch":1,"state":"running","started":"2027-01-07T12:00:00Z",`+unknown+`}`)
	checkReencoding[StepRun](t, `{"v":1,"state":"running",`+unknown+`}`)
	checkReencoding[Call](t, `{"v":1,"shardjob_callers":["w"],"parameter":"p","from":["a"],"zone":"UTC",`+unknown+`}`)
}
