package shardjob_test

import (
	"testing"
	"time"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

// testCluster adds the helpers that only this package's tests use.
type testCluster struct{ *cluster.Cluster }

func newTestCluster(t *testing.T) *testCluster {
	t.Parallel()
	return &testCluster{cluster.New(t)}
}

// startWithSkew starts an instance whose clock is skew ahead of the others'.
func (c *testCluster) startWithSkew(id string, skew time.Duration, jobs ...shardjob.Job) {
	c.T.Helper()
	c.Prepare(shardjob.Config{InstanceID: id}, jobs...).Start(c.NewClockContext(skew))
}

func newStateQuery(states ...admin.State) admin.Query {
	return admin.Query{States: states, Limit: 10_000}
}
