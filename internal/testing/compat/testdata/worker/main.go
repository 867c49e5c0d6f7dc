// Command worker runs one instance until SIGTERM, and prints a JSON line for each run. It is compiled
// against both the release and this build, and imports few packages to keep the release's build short.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"strconv"
	"sync"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob"
)

func main() {
	endpoint := flag.String("endpoint", "", "address of etcd")
	namespace := flag.String("namespace", "", "Config.Namespace")
	id := flag.String("id", "", "Config.InstanceID")
	noJobs := flag.Bool("no-jobs", false, "register no job")
	var annotations map[string]string
	flag.Func("annotations", "Job.Annotations, as JSON", func(text string) error { return json.Unmarshal([]byte(text), &annotations) })
	flag.Parse()

	etcd, err := clientv3.New(clientv3.Config{Endpoints: []string{*endpoint}})
	if err != nil {
		log.Fatal(err)
	}
	sched, err := shardjob.New(shardjob.Config{Etcd: etcd, Namespace: *namespace, InstanceID: *id, LeaseTTL: time.Minute})
	if err != nil {
		log.Fatal(err)
	}
	var outputMutex sync.Mutex
	// The checkpoint of an item counts its runs, whichever build ran them.
	countRun := func(ctx context.Context, s *shardjob.Shard) error {
		startTime := time.Now()
		sequence, _ := strconv.Atoi(string(s.Checkpoint()))
		if err := s.SaveCheckpoint(ctx, []byte(strconv.Itoa(sequence+1))); err != nil {
			return err
		}
		outputMutex.Lock()
		defer outputMutex.Unlock()
		return json.NewEncoder(os.Stdout).Encode(struct {
			Job, Instance, Request, Checkpoint string
			Item, Count                        int
			Token                              int64
			Recovered                          bool
			Fire, Start, End                   time.Time
		}{s.Job, s.Instance, s.Request, strconv.Itoa(sequence), s.Item, s.Count, s.Token, s.Recovered, s.FireTime, startTime, time.Now()})
	}
	counter := shardjob.Job{Name: "counter", Cron: "* * * * * *", Shards: 4, Misfire: shardjob.MisfireRunAll, Annotations: annotations, Handler: countRun}
	// This job has no checkpoints, so its count can change and its results are buffered.
	stateless := counter
	stateless.Name, stateless.Shards, stateless.Handler = "stateless", 2, func(context.Context, *shardjob.Shard) error { return nil }
	if !*noJobs {
		if err := errors.Join(sched.Register(counter), sched.Register(stateless)); err != nil {
			log.Fatal(err)
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := sched.Run(ctx); err != nil {
		log.Fatal(err)
	}
}
