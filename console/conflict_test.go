package console

import (
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
)

func TestOutvotedSettingsAreShown(t *testing.T) {
	t.Parallel()
	testCluster := cluster.New(t)
	testCluster.Start(newConfig("a"), shardjob.Job{Name: "j", Handler: cluster.Succeed})
	site := serveCluster(t, testCluster)
	canary := testCluster.Start(newConfig("b"), shardjob.Job{Name: "j", Parameter: "new", Handler: cluster.Succeed})
	site.waitForBody("/", "has-problem conflict", "The settings declared by instance b are outvoted")
	checkNoError(t, canary.Stop())
	site.waitForBody("/", "No job has a problem")
}
