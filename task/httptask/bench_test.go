package httptask_test

import (
	"bytes"
	"fmt"
	"net/http"
	"testing"

	"github.com/shardjob/shardjob/task/httptask"
	"github.com/shardjob/shardjob/task/internal/tasktest"
)

func BenchmarkRequest(b *testing.B) {
	for _, mib := range []int{0, 1, 10} {
		b.Run(fmt.Sprint("response-MiB=", mib), func(b *testing.B) {
			responseBody := bytes.Repeat([]byte("a line of reply\n"), mib<<16)
			address := startServer(b, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(responseBody) })
			tasktest.Measure(b, httptask.Config{URL: address, Bearer: tasktest.NewSecret(b, "a-secret-to-look-for")})
		})
	}
}
