package jobfile

import (
	"strings"
	"testing"
)

func TestParameterThatTaskCannotReceiveIsRefused(t *testing.T) {
	t.Parallel()
	text := strings.NewReplacer(
		"KIB_129", strings.Repeat("x", 129<<10), "KIB_5", strings.Repeat("x", 5<<10), "SPACES", "'"+strings.Repeat(" ", 2000)+"'",
		"QUOTES", "'"+strings.Repeat(`"`, 126<<10)+"'",
	).Replace(`
x-sql: &sql {driver: postgres, dsn: {env: DSN}, query: SELECT 1}
jobs:
  - {name: a, shell: x, parameter: KIB_129} #! parameter: SHARDJOB_PARAMETER has 132096 bytes
  - {name: b, container: x, item_parameters: {0: KIB_129}} #! item_parameters: item 0: SHARDJOB_ITEM_PARAMETER
  - {name: c, shell: x, parameter: "\0"} #! NUL
  - {name: d, http: "http://a", parameter: SPACES} #! 6000 bytes in a header
  - {name: e, http: {url: "http://a", parameter_as_body: true}, parameter: KIB_129}
  - {name: f, http: {url: "http://a", parameter_as_body: true}, item_parameters: {0: KIB_5}} #! in a header
  - {name: g, sql: *sql, parameter: KIB_129}
  - {name: h, shell: x, parameter: KIB_5}
workflows:
  - {name: direct, parameter: KIB_129, steps: [{name: s, shell: x}]} #! SHARDJOB_PARAMETER
  - {name: caller, parameter: KIB_5, steps: [{name: s, workflow: called}]} #! in a header
  - {name: called, steps: [{name: s, http: "http://a"}]}
  - {name: escaped, parameter: QUOTES, steps: [{name: s, sql: *sql}]} #! as JSON
  - name: own
    steps:
      - {name: s, shell: x, parameter: KIB_129} #! SHARDJOB_PARAMETER
`)
	_, err := parseText(text)
	if err == nil {
		t.Fatal("Parse accepted the file")
	}
	checkMarkedErrors(t, text, err)
}
