package console

import (
	"bytes"
	"cmp"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/model/cron"
)

//go:embed assets templates
var files embed.FS

var templates = template.Must(template.New("").Funcs(templateFuncs).ParseFS(files, "templates/*.html"))

const contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// httpError is an error with its HTTP status.
type httpError struct {
	status int
	text   string
}

func (f *httpError) Error() string { return f.text }

func newHTTPError(status int, format string, args ...any) error {
	return &httpError{status, fmt.Sprintf(format, args...)}
}

func getHTTPStatus(err error) int {
	if f, ok := errors.AsType[*httpError](err); ok {
		return f.status
	}
	if errors.Is(err, admin.ErrNoJob) || errors.Is(err, admin.ErrNoFire) || errors.Is(err, admin.ErrNoWorkflow) || errors.Is(err, admin.ErrNoQueue) {
		return http.StatusNotFound
	}
	return http.StatusBadGateway
}

// pageModel is the data of a page, and the body of its API response.
type pageModel interface{ title() string }

// pageBuilders is by route. The page NAME has the template NAME.html, and its JSON is at api/NAME.
var pageBuilders = map[string]func(*page) (pageModel, error){
	"audit":        buildAuditPage,
	"deadlines":    buildDeadlinesPage,
	"dependencies": buildDependenciesPage,
	"etcd":         buildEtcdPage,
	"fire":         buildFirePage,
	"fires":        buildFiresPage,
	"instance":     buildInstancePage,
	"instances":    buildInstancesPage,
	"job":          buildJobPage,
	"jobs":         buildOverviewPage,
	"pools":        buildPoolsPage,
	"run":          buildRunPage,
	"silences":     buildSilencesPage,
	"timers":       buildTimersPage,
	"workflow":     buildWorkflowPage,
}

// page is one request, and the envelope of its response.
type page struct {
	Namespace  string           `json:"namespace"`
	Namespaces []string         `json:"namespaces"`
	Etcd       connectionStatus `json:"etcd"`
	Error      string           `json:"error,omitzero"`
	// Incomplete says which pages of the ledger cannot be read, and so are not in Data.
	Incomplete string `json:"incomplete,omitzero"`
	// FanOutError says why the progress of fan-outs is missing from Data.
	FanOutError string    `json:"fan_out_error,omitzero"`
	Data        pageModel `json:"data,omitzero"`

	Name  string         `json:"-"`
	Query url.Values     `json:"-"`
	Zone  *time.Location `json:"-"`
	Now   time.Time      `json:"-"`

	console  *Console
	request  *http.Request
	view     *view
	snapshot *snapshot
}

// ServeHTTP implements [http.Handler].
func (c *Console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Content-Security-Policy", contentSecurityPolicy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Referrer-Policy", "no-referrer")
	header.Set("Cache-Control", "no-store")
	if !c.authenticate(w, r) {
		return
	}
	route := strings.TrimPrefix(r.URL.Path, "/")
	name, api := strings.CutPrefix(cmp.Or(route, "jobs"), "api/")
	requestPath, _, _ := strings.Cut(r.RequestURI, "?")
	p := &page{Name: name, Query: r.URL.Query(), Zone: time.UTC, Now: time.Now(), console: c, request: r}
	switch {
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		header.Set("Allow", "GET, HEAD")
		http.Error(w, "The console is read-only; use GET or HEAD.", http.StatusMethodNotAllowed)
	case route == "" && requestPath != "" && !strings.HasSuffix(requestPath, "/"): // relative links need the slash
		header.Set("Location", (&url.URL{Path: "./" + path.Base(requestPath) + "/", RawQuery: r.URL.RawQuery}).String())
		w.WriteHeader(http.StatusFound)
	case path.Dir(route) == "assets":
		header.Set("Cache-Control", "private, max-age=300")
		http.ServeFileFS(w, r, files, route)
	case route == "api/log":
		if err := p.serveLog(w); err != nil {
			http.Error(w, err.Error(), getHTTPStatus(err))
		}
	case pageBuilders[name] == nil:
		http.NotFound(w, r)
	default:
		p.serve(w, api)
	}
}

// loadSnapshot selects the namespace's snapshot and the time zone.
func (p *page) loadSnapshot() (err error) {
	p.Namespace, p.Namespaces = cmp.Or(p.param("namespace"), p.console.defaultClient.Namespace()), p.console.listNamespaces()
	if p.view, err = p.console.getView(p.Namespace); err != nil {
		return err
	}
	p.snapshot = p.view.waitForSnapshot(p.request.Context())
	if p.Etcd = p.view.getConnectionStatus(); p.snapshot == nil && p.Name != "etcd" {
		return newHTTPError(http.StatusServiceUnavailable, "The console has not yet loaded this namespace from etcd.")
	}
	if name := p.param("zone"); name != "" {
		zone, err := cron.LoadZone(name)
		if err != nil {
			p.Query.Del("zone")
			return newHTTPError(http.StatusBadRequest, "%v", err)
		}
		p.Zone = zone
	}
	return nil
}

func (p *page) serve(w http.ResponseWriter, api bool) {
	status, err := http.StatusOK, p.loadSnapshot()
	if err == nil {
		p.Data, err = pageBuilders[p.Name](p)
		p.Etcd = p.view.getConnectionStatus() // a read may have found an outage
	}
	if err != nil {
		status, p.Error, p.Data = getHTTPStatus(err), err.Error(), nil
	}
	var body bytes.Buffer
	if api {
		w.Header().Set("Content-Type", "application/json")
		err = json.NewEncoder(&body).Encode(p)
	} else {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		err = templates.ExecuteTemplate(&body, "layout.html", p)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.WriteHeader(status)
	_, _ = body.WriteTo(w) // fails only if the client has disconnected
}

// ignoreUnreadable records an ErrUnreadable in p.Incomplete, and returns any other err.
func (p *page) ignoreUnreadable(err error) error {
	if errors.Is(err, admin.ErrUnreadable) {
		p.Incomplete = err.Error()
		return nil
	}
	return err
}

// recordPageErrors is called for each job whose fires are on the page.
func (p *page) recordPageErrors(j *job) {
	if p.Incomplete == "" {
		_ = p.ignoreUnreadable(j.history.CheckCachedPages())
	}
}

func (p *page) param(name string) string { return strings.TrimSpace(p.Query.Get(name)) }

func (p *page) findJob(name string) (*job, error) {
	if j := p.snapshot.byName[name]; j != nil {
		p.recordPageErrors(j)
		return j, nil
	}
	return nil, newHTTPError(http.StatusNotFound, "Namespace %q has no job %.200q.", p.Namespace, name)
}

// paging is the position of one page in a list.
type paging struct {
	Page  int `json:"page"`
	Pages int `json:"pages"`
	Total int `json:"total"`
}

// paginate returns the part of list that the parameter "page" selects, or the last part.
func paginate[T any](p *page, list []T, size int) ([]T, paging, error) {
	number, err := strconv.Atoi(cmp.Or(p.param("page"), "1"))
	if err != nil || number < 1 {
		return nil, paging{}, newHTTPError(http.StatusBadRequest, "The page %.40q is not a number from 1.", p.param("page"))
	}
	at := paging{Pages: max(1, (len(list)+size-1)/size), Total: len(list)}
	at.Page = min(number, at.Pages)
	return append([]T{}, list[(at.Page-1)*size:min(at.Page*size, len(list))]...), at, nil
}
