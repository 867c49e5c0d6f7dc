package cli

import (
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/shardjob/shardjob/task"
)

// protectCredentials hides the runner's credentials from its tasks. Call it after the flags are parsed.
func protectCredentials(log *slog.Logger) {
	task.Protect(task.Secret{Env: "SHARDJOB_PASSWORD"}, task.Secret{Env: "SHARDJOB_HTTP_TOKEN"}, task.Secret{Env: "SHARDJOB_AUTH_JWT_TOKEN"}, task.Secret{Env: clusterSecretVariable})
	task.Protect(task.Secret{Env: logStoreSecretVariable})
	// These are not secrets, so output does not mask them, but a task's "shardjob" would authenticate with them.
	names := []string{"SHARDJOB_PASSWORD_FILE", "SHARDJOB_HTTP_TOKEN_FILE", "SHARDJOB_CLUSTER_SECRET_FILE", "SHARDJOB_CERT", "SHARDJOB_KEY"}
	if strings.Contains(os.Getenv("SHARDJOB_USER"), ":") {
		task.Protect(task.Secret{Env: "SHARDJOB_USER"})
	} else {
		names = append(names, "SHARDJOB_USER")
	}
	for _, name := range append(names, logStoreVariables...) {
		_ = os.Unsetenv(name) // it fails only for an invalid name
	}
	if err := denyProcessInspection(); err != nil {
		log.Warn("tasks of the runner's user can read its environment", "error", err)
	}
	if slices.ContainsFunc(os.Args, func(argument string) bool {
		flag, _, _ := strings.Cut(argument, "=")
		return flag == "--password" || flag == "--http-token" || flag == "--auth-jwt-token"
	}) {
		log.Warn("every local user can read a secret in the runner's arguments; pass it in its SHARDJOB_ variable or in a file")
	}
}
