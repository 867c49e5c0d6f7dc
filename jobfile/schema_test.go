package jobfile

import (
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"sigs.k8s.io/yaml"

	"github.com/shardjob/shardjob/alert"
)

func TestTheShippedSchemaIsCurrent(t *testing.T) {
	if schema, err := Schema(Builtin()); err != nil || string(schema) != readFile(t, "schema.json") {
		t.Errorf("run: go run ./cmd/shardjob schema >jobfile/schema.json (error: %v)", err)
	}
	kinds, _ := reflect.TypeFor[alertSpec]().FieldByName("On")
	if got, want := "["+kinds.Tag.Get("enum")+"]", fmt.Sprint(alert.Kinds()); got != want {
		t.Errorf("the file has the kinds %s, and package alert has %s", got, want)
	}
}

func TestTheSchemaAgreesWithParse(t *testing.T) {
	schema, err := jsonschema.NewCompiler().Compile("schema.json")
	if err != nil {
		t.Fatal(err)
	}
	valid := map[string]bool{
		readFile(t, "testdata/full.yaml"): true, readFile(t, "../examples/jobs.yaml"): true,
		`jobs: [{name: 7, shards: "4", timeout: 0, shell: true}]`: true,
		"jobs: [{name: a, shrads: 4, shell: x}]":                  false,
		"jobs: [{name: a, timeout: 30, shell: x}]":                false,
		"jobs: [{name: a, misfire: never, shell: x}]":             false,
		"jobs: [{name: a, shell: {scrpit: x}}]":                   false,
		"jobs: [{shell: x}]":                                      false,
		"history: {driver: mysql, dsn: text}":                     false,
	}
	for _, block := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(readFile(t, "../docs/jobfile.md"), -1) {
		valid[block[1]] = true
	}
	for text, want := range valid {
		var value any
		data, err := yaml.YAMLToJSON([]byte(text))
		if err != nil || json.Unmarshal(data, &value) != nil {
			t.Fatalf("%v in:\n%s", err, text)
		}
		_, byParse := parseText(text)
		if bySchema := schema.Validate(value); (bySchema == nil) != want || (byParse == nil) != want {
			t.Errorf("want valid = %v for:\n%s\nschema: %v\nParse: %v", want, text, bySchema, byParse)
		}
	}
}

func TestTheManualHasEveryKey(t *testing.T) {
	manual := readFile(t, "../docs/jobfile.md")
	for _, spec := range []any{
		fileSpec{}, jobSpec{}, workflowSpec{}, stepSpec{}, upstreamSpec{}, branchSpec{}, queueSpec{}, dateSpec{}, retrySpec{}, placementSpec{}, conditionSpec{},
		alertSpec{}, mailSpec{}, webhookSpec{}, historySpec{},
	} {
		for _, key := range listKeys(Builtin().listFields(reflect.TypeOf(spec))) {
			if !strings.Contains(manual, "`"+key+"`") {
				t.Errorf("docs/jobfile.md lacks `%s`", key)
			}
		}
	}
}
