package console

import (
	"html/template"
	"io/fs"
	"slices"
	"strings"
)

// The layout links every stylesheet and script in assets. console.css comes first, so that the others override it.
var (
	stylesheets = append([]string{baseStylesheet}, slices.DeleteFunc(listAssets("*.css"), func(name string) bool { return name == baseStylesheet })...)
	scripts     = listAssets("*.js")
)

const baseStylesheet = "assets/console.css"

func listAssets(pattern string) []string {
	names, _ := fs.Glob(files, "assets/"+pattern) // it fails only for a malformed pattern
	return names
}

// section is a link in the header's navigation.
type section struct {
	Title string
	// Pages are the names of the pages under this link, which leads to the first.
	Pages []string
}

// sections lists the navigation. A page that none names belongs to the first.
var sections = []section{
	{"Jobs", []string{"jobs"}},
	{"Instances", []string{"instances", "instance", "pools", "etcd"}},
	{"Operations", []string{"deadlines", "silences", "audit"}},
}

// layout is the part of every page around its content.
type layout struct {
	Stylesheets, Scripts []string
	Sections             []section
	CurrentSection       string
}

// Layout returns the assets and the navigation of the page.
func (p *page) Layout() layout {
	current := max(0, slices.IndexFunc(sections, func(s section) bool { return slices.Contains(s.Pages, p.Name) }))
	return layout{stylesheets, scripts, sections, sections[current].Title}
}

// RenderContent executes the template that has the page's name.
func (p *page) RenderContent() (template.HTML, error) {
	var content strings.Builder
	err := templates.ExecuteTemplate(&content, p.Name+".html", p)
	return template.HTML(content.String()), err // html/template has escaped it
}
