package standalone_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/shardjob/shardjob/standalone"
)

func ExampleStart() {
	dir, err := os.MkdirTemp("", "etcd") // a service would use a persistent directory
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	ctx := context.Background()
	server, err := standalone.Start(ctx, standalone.Config{Dir: dir})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	// Give this client to a scheduler, and server.Endpoint() to etcdctl.
	client := server.Client()
	if _, err := client.Put(ctx, "greeting", "hello"); err != nil {
		log.Fatal(err)
	}
	got, err := client.Get(ctx, "greeting")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(got.Kvs[0].Value))
	// Output: hello
}
