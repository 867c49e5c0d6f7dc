//go:build unix

package console

import (
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/internal/testing/cluster"
	"github.com/shardjob/shardjob/internal/testing/testbed"
)

const jobFile = `
jobs:
  - name: report
    shards: 2
    shell: echo "output of item $SHARDJOB_ITEM"; test -e "$HOME/fixed" -o $SHARDJOB_ITEM = 0
workflows:
  - name: nightly
    steps:
      - {name: load, shell: test -e "$HOME/fixed"}
`

func TestTheCommandServesAConsoleWhoseCommandsWork(t *testing.T) {
	t.Parallel()
	binary, home := testbed.BuildProgram(t, "../cmd/shardjob"), t.TempDir()
	checkNoError(t, os.WriteFile(filepath.Join(home, "jobs.yaml"), []byte(jobFile), 0o600))
	shell := func(line string) *exec.Cmd {
		cmd := exec.Command("sh", "-c", `shardjob() { exec "$0" "$@"; }; `+line, binary)
		cmd.Dir, cmd.Env = home, []string{"HOME=" + home, "PATH=" + os.Getenv("PATH")}
		return cmd
	}
	start := func(line string) *site { return newSiteFromProcess(t, testbed.StartProcess(t, shell(line))) }
	runner := start("shardjob run jobs.yaml")
	runner.waitForBody("metrics", `shardjob_cluster_job_items{job_name="report",namespace="default",state="held"} 2`,
		`shardjob_cluster_job_items{job_name="nightly",namespace="default",state="held"} 1`)
	testbed.RunProcess(t, shell("! (shardjob trigger report --wait) && ! (shardjob trigger nightly --wait)"))

	s := start("shardjob console --listen 127.0.0.1:0")
	for _, signedIn := range []*site{runner, s} {
		anonymous := &site{t: t, url: "http://" + must(url.Parse(signedIn.url)).Host + "/"}
		for path, want := range map[string]int{"": 401, "api/jobs": 401, "api/log": 401, "metrics": 200} {
			if status, _ := anonymous.get(path); status != want {
				t.Errorf("GET /%s without the token: got %d, want %d", path, status, want)
			}
		}
	}
	s.waitForBody("metrics", `shardjob_cluster_job_last_fire_failed{job_name="report",namespace="default"} 1`)
	jobs := decodeData[overview](t, s.waitForBody("api/jobs", `"troubled":3`)).Jobs
	job := decodeData[jobPage](t, s.waitForBody("api/job?job=report"))
	run := decodeData[runPage](t, s.waitForBody("api/run?id="+job.Items[1].Cells[0].Run, `"url"`))
	s.waitForBody(run.Logs[0].URL, "output of item 1")
	runner.waitForBody(run.Logs[0].URL, "output of item 1")
	checkNoError(t, checkContainsAll(testbed.RunProcess(t, shell(run.Commands[1].Shardjob)), []string{"output of item 1"}))

	checkNoError(t, os.WriteFile(filepath.Join(home, "fixed"), nil, 0o600))
	testbed.RunProcess(t, shell(run.Commands[0].Shardjob))
	testbed.RunProcess(t, shell(jobs[1].Suggestion.Shardjob)) // the step's, which resumes its workflow
	s.waitForBody("api/jobs", `"troubled":0`)

	process := testbed.StartProcess(t, shell("export SHARDJOB_HTTP_TOKEN="+testToken+"; shardjob console --listen 127.0.0.1:0"))
	guarded := &site{t: t, url: waitForLogValue(t, process, "url") + "/"}
	for _, path := range []string{"", "metrics"} {
		if status, _ := guarded.get(path); status != http.StatusUnauthorized {
			t.Errorf("/%s without the token: %d", path, status)
		}
	}
	guarded.url = strings.Replace(guarded.url, "//", "//anyone:"+testToken+"@", 1)
	guarded.waitForBody("metrics", `shardjob_cluster_up{namespace="default"} 1`)
	if strings.Contains(process.Output(), testToken) {
		t.Errorf("the log contains the configured token:\n%s", process.Output())
	}
}

func TestCommandStartsWhileEtcdIsUnreachable(t *testing.T) {
	t.Parallel()
	binary, testCluster := testbed.BuildProgram(t, "../cmd/shardjob"), cluster.New(t)
	testCluster.Start(newConfig("a"), shardjob.Job{Name: "job", Handler: cluster.Succeed})
	for name, flags := range map[string][]string{"with no user": nil, "with a user": {"--user", "reader:secret"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy := testbed.NewProxy(t, testbed.GetSharedEtcd(t).Endpoint())
			proxy.Disconnect()
			process := testbed.StartProcess(t, exec.Command(binary, append(flags,
				"console", "--listen", "127.0.0.1:0", "--endpoints", proxy.Addr(), "--namespace", testCluster.Namespace, "--dial-timeout", "1s")...))
			s := newSiteFromProcess(t, process)
			s.waitForBody("", "etcd is unreachable")
			s.waitForBody("metrics", `shardjob_cluster_up{namespace="`+testCluster.Namespace+`"} 0`)
			proxy.Restore()
			testbed.WaitUntil(t, "a client of its own", func() bool { return strings.Contains(process.Output(), "connected to etcd") })
			s.waitForBody("api/jobs", `"connected":true`, `"name":"job"`)
			if process.Terminate(); process.Wait() != 0 {
				t.Errorf("it did not stop cleanly: %s", process.Output())
			}
		})
	}
}

// newSiteFromProcess waits until process has logged its sign-in link, and uses the link's token.
func newSiteFromProcess(t *testing.T, process *testbed.Process) *site {
	link := must(url.Parse(waitForLogValue(t, process, "link")))
	link.User, link.RawQuery = url.UserPassword("anyone", link.Query().Get("token")), ""
	return &site{t: t, url: link.String()}
}

// waitForLogValue returns the first URL that the process logs under key.
func waitForLogValue(t *testing.T, process *testbed.Process, key string) string {
	pattern := regexp.MustCompile(` ` + key + `="?(http://[^\s"]+)`)
	testbed.WaitUntil(t, "the log attribute "+key, func() bool { return pattern.MatchString(process.Output()) })
	return pattern.FindStringSubmatch(process.Output())[1]
}
