package jobfile

import (
	"cmp"
	"os"
	"strings"

	"github.com/shardjob/shardjob/alert/mail"
	"github.com/shardjob/shardjob/internal/mailer"
)

// convertedAlert is an alert route in the job file's syntax.
type convertedAlert struct {
	Name string   `yaml:"name"`
	Jobs []string `yaml:"jobs"`
	Mail mailSpec `yaml:"mail"`
}

// parseRecipients reads the value of MAILTO, in which a name without a domain is a local user.
func parseRecipients(mailTo string) ([]string, error) {
	addresses := strings.FieldsFunc(mailTo, func(c rune) bool { return c == ',' || c == ' ' })
	for i, address := range addresses {
		if !strings.Contains(address, "@") {
			addresses[i] += "@localhost"
		}
	}
	return addresses, mailer.CheckAddresses(addresses)
}

// selectSender returns the first valid address of mailFrom and the defaults.
func selectSender(mailFrom string) string {
	host, _ := os.Hostname() // an empty name makes the addresses with it invalid
	for _, address := range []string{mailFrom, cmp.Or(mailFrom, "shardjob") + "@" + host} {
		if mailer.CheckAddresses([]string{address}) == nil {
			return address
		}
	}
	return "shardjob@localhost"
}

// addToAlertRoute adds a job to the route for the current MAILTO and MAILFROM, if MAILTO is valid.
func (v *converter) addToAlertRoute(job string) {
	recipients, err := parseRecipients(v.variables["MAILTO"])
	if err != nil {
		return
	}
	key := [2]string{v.variables["MAILTO"], v.variables["MAILFROM"]}
	if v.routes[key] == nil {
		// cron delivers to the local mail server. Job names are unique in a namespace, so this name is too.
		server := mail.SMTP{Host: "localhost", Port: 25, TLS: "none", From: selectSender(v.variables["MAILFROM"])}
		v.routes[key] = &convertedAlert{Name: "mailto-" + job, Mail: mailSpec{SMTP: server, To: recipients}}
		v.file.Alerts = append(v.file.Alerts, v.routes[key])
	}
	v.routes[key].Jobs = append(v.routes[key].Jobs, job)
}
