package sqltask

import (
	"bytes"
	"cmp"
	"encoding/csv"
	"fmt"
	"html/template"
	"regexp"
	"strings"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/mailer"
)

const (
	maxResultBytes    = 10 << 20
	cellOverheadBytes = 10 // counted in addition to a cell's text, so that empty cells are bounded too
)

// result keeps a statement's first rows and counts the rest.
type result struct {
	rowLimit int // rows to keep

	columns      []string
	rows         [][]string
	sizeBytes    int
	rowCount     int64
	affectedRows int64
}

func (r *result) addRow(cells [][]byte) {
	if r.rowCount++; len(r.rows) >= r.rowLimit {
		return
	}
	row := make([]string, len(cells))
	for i, cell := range cells {
		if r.sizeBytes += len(cell) + cellOverheadBytes; r.sizeBytes > maxResultBytes {
			r.rowLimit = len(r.rows)
			return
		}
		row[i] = strings.ToValidUTF8(string(cell), "\uFFFD")
	}
	r.rows = append(r.rows, row)
}

func (r *result) formatSummary() string {
	if len(r.columns) == 0 {
		return formatRowCount(r.affectedRows) + " changed"
	}
	return formatRowCount(r.rowCount)
}

func formatRowCount(n int64) string {
	if n == 1 {
		return "1 row"
	}
	return fmt.Sprint(n, " rows")
}

func (c Mail) rowLimit() int {
	if c.isCSV() {
		return cmp.Or(c.MaxRows, maxRows)
	}
	return cmp.Or(c.MaxRows, 1000)
}

var tableTemplate = template.Must(template.New("").Parse(`<!DOCTYPE html>
<html><head><meta charset="utf-8"></head><body><p>{{.Summary}}</p>
{{if .Columns}}<table border="1" cellpadding="4" style="border-collapse:collapse;white-space:pre-wrap">
<tr>{{range .Columns}}<th>{{.}}</th>{{end}}</tr>
{{- range .Rows}}
<tr>{{range .}}<td>{{.}}</td>{{end}}</tr>{{end}}</table>{{end}}</body></html>`))

func (c Mail) composeMessage(s *shardjob.Shard, runID string, r *result) mailer.Message {
	run := s.Job + " at " + s.FireTime.UTC().Format(time.DateTime) + " UTC"
	if s.Count > 1 {
		run += fmt.Sprintf(", item %d of %d", s.Item, s.Count)
	}
	summary := run + ": " + r.formatSummary() + "."
	if int64(len(r.rows)) < r.rowCount {
		summary += fmt.Sprintf(" The result is cut: this mail has only the first %d.", len(r.rows))
	}
	message := mailer.Message{To: c.To, Subject: cmp.Or(c.Subject, run), Text: summary + "\n"}
	// The key includes the rows, so that a mailbox deduplicates only an identical result.
	data := r.encodeCSV()
	message.Key = runID + message.Subject + string(data)
	if c.isCSV() {
		message.Attachments = []mailer.Attachment{{
			Name:        fmt.Sprintf("%s-%s-%d.csv", s.Job, s.FireTime.UTC().Format("20060102-150405"), s.Item),
			ContentType: "text/csv; charset=utf-8",
			Data:        append([]byte("\ufeff"), data...), // Excel needs the byte-order mark to detect UTF-8
		}}
		return message
	}
	var page strings.Builder
	_ = tableTemplate.Execute(&page, struct { // it only ranges over strings, into memory
		Summary string
		Columns []string
		Rows    [][]string
	}{summary, r.columns, r.rows})
	message.HTML = page.String()
	return message
}

func (r *result) encodeCSV() []byte {
	var out bytes.Buffer
	w := csv.NewWriter(&out)
	for _, row := range append([][]string{r.columns}, r.rows...) {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = escapeFormula(cell)
		}
		if len(cells) == 1 && cells[0] == "" { // readers would drop an empty line
			w.Flush()
			out.WriteString("\"\"\n")
			continue
		}
		_ = w.Write(cells) // a Buffer does not fail
	}
	w.Flush()
	return out.Bytes()
}

var (
	formulaPattern = regexp.MustCompile(`^(\s*[-+=@]|[\t\r])`)
	negativeNumber = regexp.MustCompile(`^-\d+(\.\d+)?([eE][-+]?\d+)?$`)
)

// escapeFormula prevents a spreadsheet from evaluating cell as a formula.
func escapeFormula(cell string) string {
	if formulaPattern.MatchString(cell) && !negativeNumber.MatchString(cell) {
		return "'" + cell
	}
	return cell
}
