package shell_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shardjob/shardjob/internal/testing/testbed"
	"github.com/shardjob/shardjob/task/internal/tasktest"
	"github.com/shardjob/shardjob/task/shell"
)

// It sets TMPDIR, so it runs alone, and no other test's attempt takes its group.
func TestAReusedGroupHasNothingOfTheEarlierAttempt(t *testing.T) {
	directory := t.TempDir()
	t.Setenv("TMPDIR", directory)
	// runScript returns the attempt's process group and SHARDJOB_CTL.
	runScript := func(script string) (group, control string) {
		t.Helper()
		const report = `read -r _ _ _ _ group _ </proc/$$/stat; echo "$group $SHARDJOB_CTL" >report; `
		if err := (shell.Config{Script: report + script, Dir: directory}).Handler()(t.Context(), tasktest.NewShard()); err != nil {
			t.Fatalf("script %q: %v", script, err)
		}
		text, _ := os.ReadFile(filepath.Join(directory, "report")) // a missing one fails the checks
		group, control, _ = strings.Cut(strings.TrimSpace(string(text)), " ")
		return group, control
	}
	const checkDirectory = `[ "$(ls "${SHARDJOB_CTL%/*}" | xargs)" = "ctl requests" ] && "$SHARDJOB_CTL" output works &&
		[ "$(stat -c %a "${SHARDJOB_CTL%/*}" "${SHARDJOB_CTL%/*}/requests" | xargs)" = "700 600" ] && ! grep -q secret "$SHARDJOB_CTL"`
	for _, script := range []string{
		":", `echo secret >"${SHARDJOB_CTL%/*}/file"`, `: >"$SHARDJOB_CTL"`, `rm -r "${SHARDJOB_CTL%/*}"`,
		`printf '#!/bin/sh\n#secret' 1<>"$SHARDJOB_CTL"`, `chmod 777 "${SHARDJOB_CTL%/*}"`, `chmod 0 "${SHARDJOB_CTL%/*}/requests"`,
	} {
		// A group is not reused past its age limit.
		testbed.WaitUntil(t, "a reused group after "+script, func() bool {
			firstGroup, firstControl := runScript(script)
			group, _ := runScript(`[ ! -e '` + firstControl + `' ] && ` + checkDirectory)
			return group == firstGroup
		})
	}

	killedGroup, _ := runScript(":")
	_ = exec.Command("kill", "-s", "STOP", killedGroup).Run() // it fails if the group was not kept
	if group, _ := runScript(":"); group == killedGroup {
		t.Errorf("group %s was reused although its watchdog is stopped", group)
	}
	testbed.WaitUntil(t, "the end of the idle groups", func() bool { return len(listScratchDirectories(directory)) == 0 })
}
