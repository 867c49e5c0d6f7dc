// Package mailer sends mail over SMTP, for alerts and for the results of SQL tasks.
package mailer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	netmail "net/mail"
	"net/textproto"
	"strings"
	"time"

	"github.com/wneessen/go-mail"
	"github.com/wneessen/go-mail/smtp"

	"github.com/shardjob/shardjob/internal/tlsconfig"
	"github.com/shardjob/shardjob/task"
)

// Config configures an SMTP server and the sender. Host and From are required.
type Config struct {
	// Host is the server's name or address, without a port.
	Host string `yaml:"host"`
	// Port is the server's port. Zero: 587, or 465 for TLS "implicit", or 25 for TLS "none".
	Port int `yaml:"port,omitempty"`
	// TLS is "starttls", which fails if the server does not offer it, "implicit" or "none".
	// Empty: "implicit" on port 465, else "starttls".
	TLS string `yaml:"tls,omitempty"`
	// CAFile holds the certificates to trust, as PEM. Empty: the system's.
	CAFile string `yaml:"ca_file,omitempty" is:"path"`
	// Username and Password are the SMTP AUTH credentials. Empty: no authentication.
	Username string      `yaml:"username,omitempty"`
	Password task.Secret `yaml:"password,omitempty"`
	// From is the sender, as "jobs@example.com" or "Jobs <jobs@example.com>".
	From string `yaml:"from"`
	// Timeout limits the sending of one message. Zero: a minute.
	Timeout time.Duration `yaml:"timeout,omitempty" is:"positive"`
}

// Message is one mail.
type Message struct {
	To []string
	// Recipients are those of To that get this copy. Empty: all.
	Recipients []string
	Subject    string
	// Text is the plain body. HTML is an optional alternative, which the caller has escaped.
	Text, HTML  string
	Attachments []Attachment
	// Key determines the Message-ID, so that a mailbox can deduplicate a message that was sent twice. Empty: a
	// random id.
	Key string
}

// Attachment is a file in a message.
type Attachment struct {
	Name, ContentType string
	Data              []byte
}

const (
	startTLS    = "starttls"
	implicitTLS = "implicit"
	noTLS       = "none"
)

var defaultPorts = map[string]int{startTLS: 587, implicitTLS: 465, noTLS: 25}

func (c Config) tlsMode() string {
	if c.TLS == "" && c.Port == defaultPorts[implicitTLS] {
		return implicitTLS
	}
	return cmp.Or(strings.ToLower(c.TLS), startTLS)
}

// Validate returns all errors, each as a [task.FieldError].
func (c Config) Validate() error {
	var m task.Mistakes
	if c.Host == "" {
		m.Addf("host", "the SMTP server's host is missing")
	} else if net.ParseIP(c.Host) == nil && strings.ContainsAny(c.Host, ":/@ ") {
		m.Addf("host", "the SMTP host must be only a host name or an IP address; set the port in the key port")
	}
	if c.Port < 0 || c.Port > 65535 {
		m.Addf("port", "the port %d is not from 1 to 65535", c.Port)
	}
	if defaultPorts[c.tlsMode()] == 0 {
		m.Addf("tls", "tls is %q; use starttls, implicit or none", c.TLS)
	}
	if c.Username != "" {
		m.Add("password", c.Password.Validate())
	} else if !c.Password.IsZero() {
		m.Addf("username", "a password needs a username")
	}
	m.Add("from", CheckAddresses([]string{c.From}))
	if c.Timeout < 0 {
		m.Addf("timeout", "the timeout %v is negative", c.Timeout)
	}
	return m.Err()
}

// CheckAddresses returns an error if addresses is empty or an element is not one mail address.
func CheckAddresses(addresses []string) error {
	if len(addresses) == 0 {
		return errors.New("the list is empty; add at least one mail address")
	}
	var errs []error
	for _, address := range addresses {
		if _, err := netmail.ParseAddress(address); err != nil {
			errs = append(errs, fmt.Errorf("%q is not one mail address, such as ops@example.com", address))
		}
	}
	return errors.Join(errs...)
}

// Send delivers a message to the recipients that the server accepts, and reports the others in a
// [RecipientsError]. Its error never holds the password.
func (c Config) Send(ctx context.Context, message Message) error {
	if err := errors.Join(c.Validate(), CheckAddresses(message.To)); err != nil {
		return err
	}
	redactor := task.NewRedactor()
	ctx, cancel := context.WithTimeout(ctx, c.timeout())
	defer cancel()
	err := c.send(ctx, message, redactor)
	if err == nil {
		return nil
	}
	if !errors.As(err, new(*RecipientsError)) {
		err = cmp.Or(context.Cause(ctx), err)
	}
	return redactor.Error(fmt.Errorf("sending mail through %s: %w", c.Host, err))
}

func (c Config) timeout() time.Duration { return cmp.Or(c.Timeout, time.Minute) }

func (c Config) send(ctx context.Context, message Message, redactor *task.Redactor) error {
	msg, err := c.composeMessage(message)
	if err != nil {
		return err
	}
	client, err := c.newClient(ctx, redactor)
	if err != nil {
		return err
	}
	session, err := client.DialToSMTPClientWithContext(ctx)
	if err != nil {
		return err
	}
	recipients := message.Recipients
	if len(recipients) == 0 {
		recipients = message.To
	}
	err = runTransaction(session, msg, recipients)
	_ = client.CloseWithSMTPClient(session) // the server has accepted the message, so a QUIT error is no failure
	return err
}

// newClient returns a client whose connection is closed when ctx is done.
func (c Config) newClient(ctx context.Context, redactor *task.Redactor) (*mail.Client, error) {
	config, err := tlsconfig.Load(c.CAFile)
	if err != nil {
		return nil, err
	}
	config.ServerName = c.Host
	mode := c.tlsMode()
	port := cmp.Or(c.Port, defaultPorts[mode])
	dial := func(context.Context, string, string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(c.Host, fmt.Sprint(port)))
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, func() { conn.Close() })
		if mode == implicitTLS {
			return tls.Client(conn, config), nil
		}
		return conn, nil
	}
	options := []mail.Option{
		mail.WithDialContextFunc(dial), mail.WithTLSConfig(config), mail.WithTimeout(c.timeout()),
	}
	if mode != startTLS {
		options = append(options, mail.WithTLSPolicy(mail.NoTLS))
	}
	if c.Username != "" {
		password, err := redactor.Read(c.Password)
		if err != nil {
			return nil, err
		}
		// PLAIN and LOGIN refuse an unencrypted connection, except to localhost.
		options = append(options, mail.WithUsername(c.Username), mail.WithPassword(password),
			mail.WithOpportunisticSMTPAuth(mail.SMTPAuthPlain, mail.SMTPAuthLogin, mail.SMTPAuthSCRAMSHA256, mail.SMTPAuthCramMD5))
	}
	return mail.NewClient(c.Host, options...)
}

func (c Config) composeMessage(message Message) (*mail.Msg, error) {
	msg := mail.NewMsg(mail.WithNoDefaultUserAgent())
	errs := []error{msg.From(c.From), msg.To(message.To...)}
	msg.Subject(strings.Join(strings.Fields(message.Subject), " "))
	msg.SetGenHeader("Auto-Submitted", "auto-generated") // suppresses out-of-office replies
	if message.Key != "" {
		sum := sha256.Sum256([]byte(message.Key))
		msg.SetMessageIDWithValue(fmt.Sprintf("%x@shardjob.invalid", sum[:16]))
	}
	msg.SetBodyString(mail.TypeTextPlain, message.Text)
	if message.HTML != "" {
		msg.AddAlternativeString(mail.TypeTextHTML, message.HTML)
	}
	for _, file := range message.Attachments {
		errs = append(errs, msg.AttachReader(file.Name, bytes.NewReader(file.Data),
			mail.WithFileContentType(mail.ContentType(file.ContentType))))
	}
	return msg, errors.Join(errs...)
}

// ErrContentRejected means that the server answered the message's data with a 5xx reply.
var ErrContentRejected = errors.New("the server rejected the message")

// RecipientsError lists the recipients that the server refused. It accepted the message for all others.
type RecipientsError struct {
	// Replies has the server's reply for each refused element of the recipient list.
	Replies map[string]error
	text    string
}

func (e *RecipientsError) Error() string { return e.text }

// IsPermanent reports whether err holds a 5xx reply, after which RFC 5321 forbids the same request.
func IsPermanent(err error) bool {
	reply, ok := errors.AsType[*textproto.Error](err)
	return ok && reply.Code >= 500
}

// runTransaction sends msg to the recipients that the server accepts. The library's own transaction
// aborts at the first refused recipient.
func runTransaction(session *smtp.Client, msg *mail.Msg, recipients []string) error {
	sender, err := msg.GetSender(false)
	if err != nil {
		return err
	}
	if err := session.Mail(sender); err != nil {
		return fmt.Errorf("MAIL FROM: %w", err)
	}
	replies, accepted := map[string]error{}, false
	var descriptions []string
	for _, recipient := range recipients {
		parsed, err := netmail.ParseAddress(recipient)
		if err != nil {
			return err
		}
		switch err := session.Rcpt((&netmail.Address{Address: parsed.Address}).String()); {
		case err == nil:
			accepted = true
		case errors.As(err, new(*textproto.Error)):
			replies[recipient], descriptions = err, append(descriptions, fmt.Sprintf("%s (%v)", parsed.Address, err))
		default:
			return fmt.Errorf("RCPT TO: %w", err)
		}
	}
	if accepted {
		if err := writeData(session, msg); err != nil {
			return err
		}
	}
	if len(replies) == 0 {
		return nil
	}
	text := fmt.Sprintf("the server refused %d of %d recipients: %s", len(descriptions), len(recipients), strings.Join(descriptions, ", "))
	return &RecipientsError{Replies: replies, text: text}
}

func writeData(session *smtp.Client, msg *mail.Msg) error {
	writer, err := session.Data()
	if err == nil {
		_, err = msg.WriteTo(writer)
	}
	if err != nil {
		return fmt.Errorf("DATA: %w", err)
	}
	if err = writer.Close(); IsPermanent(err) {
		return fmt.Errorf("%w: %w", ErrContentRejected, err)
	}
	return err
}
