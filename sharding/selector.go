package sharding

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const maxSelectorLength = 4096

// A selector matches labels that meet all of its requirements.
type selector []requirement

// A requirement asks that a label exists and, if values are given, has one of them.
type requirement struct {
	key     string
	values  []string
	negated bool
}

const labelWord = `[^\s\p{Z},=!()<>"'&|;:]+`

// Each form captures the key, the operator and the values.
var requirementForms = []*regexp.Regexp{
	regexp.MustCompile(`^(?P<op>!?) ?(?P<key>` + labelWord + `)$`),
	regexp.MustCompile(`^(?P<key>` + labelWord + `) ?(?P<op>==?|!=) ?(?P<values>(?:` + labelWord + `)?)$`),
	regexp.MustCompile(`^(?P<key>` + labelWord + `) (?P<op>(?i:in|not ?in)) ?\( ?(?P<values>` + labelWord + `(?: ?, ?` + labelWord + `)*) ?\)$`),
}

func parseSelector(text string) (selector, error) {
	if len(text) > maxSelectorLength {
		return nil, fmt.Errorf("selector has %d bytes, more than the limit of %d", len(text), maxSelectorLength)
	}
	if strings.TrimSpace(text) == "" {
		return nil, nil
	}
	var s selector
	for _, part := range splitRequirements(text) {
		part = strings.Join(strings.Fields(part), " ")
		r, ok := parseRequirement(part)
		if !ok {
			return nil, fmt.Errorf(`selector %q: cannot read %q; join with commas any of "key=value", "key!=value", "key", "!key", "key in (a,b)" and "key notin (a,b)"`, text, part)
		}
		s = append(s, r)
	}
	return s, nil
}

// splitRequirements cuts text at the commas that are outside parentheses.
func splitRequirements(text string) []string {
	var parts []string
	start, inList := 0, false
	for i, c := range text {
		switch {
		case c == '(' || c == ')':
			inList = c == '('
		case c == ',' && !inList:
			parts, start = append(parts, text[start:i]), i+1
		}
	}
	return append(parts, text[start:])
}

func parseRequirement(text string) (requirement, bool) {
	for _, form := range requirementForms {
		match := form.FindStringSubmatch(text)
		if match == nil {
			continue
		}
		op := strings.ToLower(match[form.SubexpIndex("op")])
		r := requirement{
			key:     match[form.SubexpIndex("key")],
			negated: strings.HasPrefix(op, "!") || strings.HasPrefix(op, "not"),
		}
		if i := form.SubexpIndex("values"); i >= 0 {
			r.values = strings.Split(strings.ReplaceAll(match[i], " ", ""), ",")
		}
		return r, true
	}
	return requirement{}, false
}

func (s selector) matches(labels map[string]string) bool {
	for _, r := range s {
		value, exists := labels[r.key]
		if met := exists && (r.values == nil || slices.Contains(r.values, value)); met == r.negated {
			return false
		}
	}
	return true
}

// Select returns the instances that match p.Selector. An invalid selector matches none.
func (p Placement) Select(instances []Instance) []Instance {
	s, err := parseSelector(p.Selector)
	return slices.DeleteFunc(slices.Clone(instances), func(i Instance) bool { return err != nil || !s.matches(i.Labels) })
}
