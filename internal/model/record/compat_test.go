package record

import (
	"reflect"
	"slices"
	"strings"
	"testing"
)

func listJSONMembers(structType reflect.Type, prefix string) (names []string) {
	for field := range structType.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case name == "-":
		case field.Anonymous:
			names = append(names, listJSONMembers(field.Type, prefix)...)
		case field.Type.Kind() == reflect.Struct:
			names = append(names, listJSONMembers(field.Type, prefix+name+".")...)
		default:
			names = append(names, prefix+name)
		}
	}
	return names
}

func TestSettingsHaveOnlyTheMembersOfTheFirstRelease(t *testing.T) {
	want := strings.Fields(`description cron zone start end exclude jitter shards parameter item_parameters
		placement.strategy placement.selector placement.static misfire misfire_grace misfire_backlog timeout
		retry.max retry.delay retry.factor retry.max_delay retry.jitter at_most_once crash_limit priority
		max_concurrent history annotations`)
	if got := listJSONMembers(reflect.TypeFor[Settings](), ""); !slices.Equal(got, want) {
		t.Errorf("members of Settings = %v, want %v; commit 4ef06df erases any other, so store a new setting as an annotation", got, want)
	}
}

func checkReencoding[R Record](t *testing.T, want string) {
	t.Helper()
	decoded, err := Decode[R]([]byte(want))
	if err != nil {
		t.Fatal(err)
	}
	if got := Encode(decoded); got != want {
		t.Errorf("re-encoded %T:\n got %s\nwant %s", decoded, got, want)
	}
}

func TestUnknownMembersAreEncodedAgain(t *testing.T) {
	const fire, unknown = `"fire":"2027-01-07T12:00:00Z"`, `"future":{"text":"<\u2028","number":12345678901234567890},"flag":true`
	checkReencoding[Item](t, `{"v":1,"open":[{`+fire+`,`+unknown+`}],"last_failure":{`+fire+`,"state":"failed",`+unknown+`},`+unknown+`}`)

}
