package cli

import (
	"cmp"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// buildInfo is what the Go toolchain recorded. Only a build in a clone has a commit.
type buildInfo struct {
	Version    string `json:"version"`
	Commit     string `json:"commit,omitzero"`
	CommitTime string `json:"commit_time,omitzero"`
	Go         string `json:"go"`
	Platform   string `json:"platform"`
}

func readBuildInfo() buildInfo {
	info, _ := debug.ReadBuildInfo()
	info = cmp.Or(info, &debug.BuildInfo{})
	settings := map[string]string{}
	for _, setting := range info.Settings {
		settings[setting.Key] = setting.Value
	}
	return buildInfo{info.Main.Version, settings["vcs.revision"], settings["vcs.time"], runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
}

func (a *app) newVersionCommand() *cobra.Command {
	return newCommand("version", "Print the version, the commit and the platform of this build", func(*cobra.Command, []string) error {
		info := readBuildInfo()
		return a.out.printValue(info, func() {
			a.out.printProperties([][]string{
				{"Version", info.Version}, {"Commit", info.Commit}, {"Committed", info.CommitTime}, {"Go", info.Go}, {"Platform", info.Platform},
			})
		})
	})
}
