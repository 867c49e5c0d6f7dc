package shardjob_test

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

func TestRegisterRefusesAJobThatExceedsTheCatalogLimit(t *testing.T) {
	c := newTestCluster(t)
	in := c.Prepare(shardjob.Config{})
	// Names that share a catalog reach its limit with a sixteenth of the jobs.
	var jobs []shardjob.Job
	for i := 0; len(jobs) < 8000; i++ {
		if name := fmt.Sprintf("%0200d", i); crc32.ChecksumIEEE([]byte(name))%16 == 0 {
			jobs = append(jobs, c.NewManualJob(name, 1, nil))
		}
	}
	var err error
	refused := slices.IndexFunc(jobs, func(job shardjob.Job) bool { err = in.Register(job); return err != nil })
	if refused < 0 || !strings.Contains(err.Error(), "job catalog") {
		t.Fatalf("got %v after %d jobs, want an error that names the job catalog", err, len(jobs))
	}
	c.RequireNoError(in.Replace(jobs[0]))
	c.RequireNoError(in.Unregister(jobs[0].Name))
	c.RequireNoError(in.Register(jobs[refused]))
}

func TestNewRefusesAnOversizedLiveRecord(t *testing.T) {
	t.Parallel()
	_, err := shardjob.New(shardjob.Config{Etcd: testbed.NewClient(t), Namespace: "billing", Labels: map[string]string{"zone": strings.Repeat("x", 2<<20)}})
	if err == nil || !strings.Contains(err.Error(), "Labels") {
		t.Errorf("got %v, want an error that names Labels", err)
	}
}
