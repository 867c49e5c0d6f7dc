package docs

import (
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// A Go block that starts with "package" is a complete program, and is type-checked unchanged. Any other
// block is a fragment: optional imports, followed by one of:
//
//   - declarations;
//   - fields of a shardjob.Config, if it ends with a comma;
//   - statements of a function that returns an error.
//
// A fragment can use imports and placeholders. It may leave a value unused, and may omit a function's
// last return.

const modulePath = "github.com/shardjob/shardjob"

var imports = []string{
	"cmp", "context", "database/sql", "errors", "fmt", "log", "log/slog", "net/http", "os", "testing", "testing/synctest", "time",
	"go.etcd.io/etcd/client/pkg/v3/transport", "go.etcd.io/etcd/client/v3",
	"go.uber.org/zap", "google.golang.org/grpc", "google.golang.org/grpc/backoff",
	modulePath, modulePath + "/admin", modulePath + "/alert", modulePath + "/alert/mail", modulePath + "/alert/webhook",
	modulePath + "/console", modulePath + "/dataflow", modulePath + "/history", modulePath + "/runlog",
	modulePath + "/runlog/logclient", modulePath + "/sharding", modulePath + "/shardjobtest", modulePath + "/shardjobtest/memetcd",
	modulePath + "/task", modulePath + "/task/shell", modulePath + "/workflow", modulePath + "/workflow/depend",
}

// placeholders maps a page to the declarations that its fragments can use; the key "" applies to every page.
// A placeholder shadows an import of its name, and a fragment's own declaration shadows a placeholder.
var placeholders = map[string][]string{
	"": {
		"var ctx context.Context", "var sched *shardjob.Scheduler", "var config shardjob.Config", "var mux *http.ServeMux",
	},
	"README.md":         {"var etcd *clientv3.Client"},
	"docs/audit.md":     {"var etcd *clientv3.Client"},
	"docs/backfills.md": {"var etcd *clientv3.Client"},
	"docs/control.md":   {"var etcd *clientv3.Client"},
	"docs/routing.md":   {"var etcd *clientv3.Client"},
	"docs/placement.md": {"var sendInvoices shardjob.Handler"},
	"docs/testing.md":   {"var sendInvoices shardjob.Handler"},
	"docs/alerts.md":    {"var client *admin.Client"},
	"docs/console.md":   {"var client *clientv3.Client"},
	"docs/counts.md":    {"var job shardjob.Job", "var handler shardjob.Handler"},
	"docs/cron.md":      {"var settle shardjob.Handler"},
	"docs/dataflow.md": {
		"type Invoice struct{ ID int64 }", "var handler shardjob.Handler",
		"var store interface{ After(ctx context.Context, id int64, item, count, limit int) ([]Invoice, int64, error) }",
		"var mailer interface{ Send(context.Context, []Invoice) error }", "type Account struct{}",
		"var bank interface{ ListAccounts(ctx context.Context, id int64, item, count, limit int) ([]Account, int64, error); Settle(context.Context, time.Time, []Account) error }",
	},
	"docs/dependencies.md": {"var writeReport shardjob.Handler"},
	"docs/elasticjob.md":   {"var settle shardjob.Handler"},
	"docs/history.md":      {"var client *admin.Client", "var publish func(context.Context, admin.Fire) error"},
	"docs/jobs.md": {
		"var customersDueAt func(time.Time) []string", "var send func(ctx context.Context, customer, key string) error",
	},
	"docs/logs.md": {
		"var client *clientv3.Client", "var store *runlog.Store", "var logURL string", "var token string", "var runID string",
	},
	"docs/types.md": {
		"type Refund struct{ Order string; Cents int64 }", "type Receipt struct{}", "var client *admin.Client",
		"var payments interface{ Refund(ctx context.Context, key string, refund any) (Receipt, error) }",
	},
	"docs/workflows.md": {
		"var extract shardjob.Handler", "var load shardjob.Handler", "var alert shardjob.Handler", "var fileName string",
		"var decide, reload, reindex, merge, publish, listTenants, report shardjob.Handler", "var export shardjob.Handler",
	},
}

var (
	leadingImports    = regexp.MustCompile(`\A(?:import (?:\([^)]*\)|.*)\n+)*`)
	allowedInFragment = regexp.MustCompile(`declared and not used|imported( as \w+)? and not used|\) is not used$|^missing return$`)
)

func (b block) isProgram() bool { return strings.HasPrefix(b.text, "package ") }

// parse returns the block as a file whose positions are those of its page.
func (b block) parse(files *token.FileSet) (*ast.File, error) {
	parse := func(source string) (*ast.File, error) {
		return parser.ParseFile(files, "", source, parser.SkipObjectResolution)
	}
	lineDirective := func(line int) string { return fmt.Sprintf("\n//line %s:%d\n", b.page, line) }
	if b.isProgram() {
		return parse(lineDirective(b.line) + b.text)
	}
	ownImports := leadingImports.FindString(b.text)
	declarations := map[string]string{}
	for _, placeholder := range slices.Concat(placeholders[""], placeholders[b.page]) {
		declarations[strings.Fields(placeholder)[1]] = placeholder + "\n"
	}
	header := "package fragment\n"
	for _, name := range imports {
		if quoted := `"` + name + `"`; !strings.Contains(ownImports, quoted) && declarations[path.Base(name)] == "" {
			header += "import " + quoted + "\n"
		}
	}
	header += lineDirective(b.line) + ownImports
	body := lineDirective(b.line+strings.Count(ownImports, "\n")) + b.text[len(ownImports):]
	switch file, err := parse(header + body); {
	case err == nil:
		for _, name := range listDeclaredNames(file) {
			delete(declarations, name)
		}
	case strings.HasSuffix(body, ",\n"):
		body = "var _ = shardjob.Config{" + body + "}\n"
	default:
		body = "func _() error {" + body + "}\n"
	}
	return parse(header + body + "//line placeholders:1\n" + strings.Join(slices.Sorted(maps.Values(declarations)), ""))
}

// listDeclaredNames returns the names of a file's functions and types.
func listDeclaredNames(file *ast.File) (names []string) {
	for node := range ast.Preorder(file) {
		switch node := node.(type) {
		case *ast.FuncDecl:
			names = append(names, node.Name.Name)
		case *ast.TypeSpec:
			names = append(names, node.Name.Name)
		}
	}
	return names
}

// compiler type-checks blocks against the packages as the go command builds them.
type compiler struct {
	files    *token.FileSet
	packages types.Importer
}

func newCompiler(t *testing.T, blocks []block) compiler {
	t.Helper()
	files, paths := token.NewFileSet(), slices.Clone(imports)
	for _, b := range blocks {
		if file, err := b.parse(files); err == nil { // check reports the error
			for _, spec := range file.Imports {
				paths = append(paths, strings.Trim(spec.Path.Value, `"`))
			}
		}
	}
	slices.Sort(paths)
	list := exec.Command("go", append([]string{"list", "-export", "-f", "{{.ImportPath}} {{.Export}}"}, slices.Compact(paths)...)...)
	list.Stderr = t.Output()
	out, err := list.Output()
	requireNoError(t, err)
	exports := map[string]string{}
	for line := range strings.Lines(string(out)) {
		name, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		exports[name] = file
	}
	return compiler{files, importer.ForCompiler(files, "gc", func(name string) (io.ReadCloser, error) { return os.Open(exports[name]) })}
}

func (c compiler) check(b block) error {
	file, err := b.parse(c.files)
	if err != nil {
		return err
	}
	var errs []error
	config := types.Config{Importer: c.packages, Error: func(err error) {
		if found, _ := errors.AsType[types.Error](err); b.isProgram() || !allowedInFragment.MatchString(found.Msg) {
			errs = append(errs, err)
		}
	}}
	_, _ = config.Check(file.Name.Name, c.files, []*ast.File{file}, nil) // config.Error has collected every error
	return errors.Join(errs...)
}

func TestGoBlocksCompile(t *testing.T) {
	t.Parallel()
	var blocks []block
	for _, p := range readPages(t) {
		blocks = append(blocks, p.code...)
	}
	if !slices.ContainsFunc(blocks, block.isProgram) {
		t.Error("found no complete program; the tutorial must have one")
	}
	c := newCompiler(t, blocks)
	for _, b := range blocks {
		if err := c.check(b); err != nil {
			t.Error(err)
		}
	}

	for text, want := range map[string]string{
		"package main\n\nimport \"os\"\n":                  `page.md:12: "os" imported and not used`,
		"shardjob.Job{Shard: 1}\n":                         "page.md:10: unknown field Shard",
		"Namespace: 1,\n":                                  "page.md:10: cannot use 1",
		"func f() error { return sched.Start() }\n":        "page.md:10: sched.Start undefined",
		"import \"fmt\"\n\nreturn sched.Register(job)\n":   "page.md:12: undefined: job",
		"if err := sched.Ready(); err != nil { return }\n": "page.md:10: not enough return values",
	} {
		if err := c.check(block{"page.md", 10, text}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("invalid block %q: got error %v, want %s", text, err, want)
		}
	}
}
