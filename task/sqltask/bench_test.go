package sqltask_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/sqltask"
)

func BenchmarkQuery(b *testing.B) {
	postgres := sqltask.Config{Driver: "postgres", DSN: tasktest.NewSecret(b, testbed.StartPostgres(b))}
	mySQL := sqltask.Config{Driver: "mysql", DSN: tasktest.NewSecret(b, testbed.StartMariaDB(b))}
	smtp := sqltask.SMTP{Host: "127.0.0.1", Port: startDiscardSMTPServer(b), TLS: "none", From: "jobs@example.com"}
	measure := func(name string, config sqltask.Config) {
		b.Run(name, func(b *testing.B) { tasktest.Measure(b, config) })
	}
	for _, rows := range []int{1, 10_000, 100_000} {
		postgres.Query = fmt.Sprintf(`SELECT n, 'a customer', -n FROM generate_series(1, %d) n`, rows)
		mySQL.Query = fmt.Sprintf(`SELECT seq, 'a customer', -seq FROM seq_1_to_%d`, rows)
		measure(fmt.Sprint("postgres/rows=", rows), postgres)
		measure(fmt.Sprint("mysql/rows=", rows), mySQL)
		for _, format := range []string{"csv", "table"} {
			mailed := postgres
			mailed.Mail = &sqltask.Mail{SMTP: smtp, To: []string{"ops@example.com"}, Format: format, MaxRows: rows}
			measure(fmt.Sprintf("postgres-%s/rows=%d", format, rows), mailed)
		}
	}
}

// startDiscardSMTPServer returns the port of a server that stores nothing, so that its cost is negligible.
func startDiscardSMTPServer(b *testing.B) int {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			acceptAll(conn)
			conn.Close()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func acceptAll(conn io.ReadWriter) {
	fmt.Fprint(conn, "220 ready\r\n")
	inMessage := false
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		switch line := lines.Text(); {
		case inMessage && line != ".":
		case line == "DATA":
			inMessage = true
			fmt.Fprint(conn, "354 go on\r\n")
		case strings.HasPrefix(line, "QUIT"):
			fmt.Fprint(conn, "221 bye\r\n")
		default:
			inMessage = false
			fmt.Fprint(conn, "250 ok\r\n")
		}
	}
}
