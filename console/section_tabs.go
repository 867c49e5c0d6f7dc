package console

import "slices"

// tab is a link to another page of the same section.
type tab struct{ Name, Title string }

var tabGroups = [][]tab{
	{{"instances", "Instances"}, {"pools", "Pools"}, {"etcd", "etcd"}},
	{{"deadlines", "Deadlines"}, {"silences", "Silences and pauses"}, {"audit", "Audit log"}},
}

// SectionTabs returns the tabs that include this page.
func (p *page) SectionTabs() []tab {
	for _, group := range tabGroups {
		if slices.ContainsFunc(group, func(t tab) bool { return t.Name == p.Name }) {
			return group
		}
	}
	return nil
}
