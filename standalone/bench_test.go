package standalone_test

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/standalone"
)

// BenchmarkStart measures the time from Start to the first completed read, with fsync enabled.
func BenchmarkStart(b *testing.B) {
	start := func(b *testing.B, dir string) *standalone.Server {
		server, err := standalone.Start(b.Context(), standalone.Config{Dir: dir, Logger: slog.New(slog.DiscardHandler)})
		requireNoError(b, err)
		_, err = server.Client().Get(b.Context(), "key")
		requireNoError(b, err)
		return server
	}
	measure := func(name string, dir func() string) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				server := start(b, dir())
				b.StopTimer()
				server.Close()
				b.StartTimer()
			}
		})
	}
	measure("new", b.TempDir)
	for _, keys := range []int{10_000, 100_000} {
		dir := b.TempDir()
		server := start(b, dir)
		puts := make([]clientv3.Op, 100)
		for first := 0; first < keys; first += len(puts) {
			for i := range puts {
				puts[i] = clientv3.OpPut(fmt.Sprint("key/", first+i), strings.Repeat("x", 500))
			}
			_, err := server.Client().Txn(b.Context()).Then(puts...).Commit()
			requireNoError(b, err)
		}
		server.Close()
		measure(fmt.Sprint("keys=", keys), func() string { return dir })
	}
}
