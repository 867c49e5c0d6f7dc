package cli

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/runlog"
	"github.com/shardjob/shardjob/runlog/logclient"
	"github.com/shardjob/shardjob/runlog/logstore"
	"github.com/shardjob/shardjob/runlog/logstore/s3store"
	"github.com/shardjob/shardjob/standalone"
	"github.com/shardjob/shardjob/task"
)

const logStoreSecretVariable = "SHARDJOB_LOG_STORE_SECRET_KEY"

// logStoreVariables are the other variables that configure the store. A task must not inherit them without the secret.
var logStoreVariables = []string{
	"SHARDJOB_LOG_STORE", "SHARDJOB_LOG_STORE_ENDPOINT", "SHARDJOB_LOG_STORE_REGION", "SHARDJOB_LOG_STORE_ACCESS_KEY", "SHARDJOB_LOG_STORE_SECRET_KEY_FILE",
}

// logStoreFlags select the shared log store.
type logStoreFlags struct{ location, endpoint, region, accessKey, secretKeyFile string }

func (l *logStoreFlags) addFlags(f *pflag.FlagSet) {
	f.StringVar(&l.location, "log-store", "", "shared store of all runners' logs: a `directory`, or s3://BUCKET/PREFIX")
	f.StringVar(&l.endpoint, "log-store-endpoint", "", "`URL` of an S3-compatible server (default: Amazon S3)")
	f.StringVar(&l.region, "log-store-region", "", "`region` of the bucket (default: ask the server)")
	f.StringVar(&l.accessKey, "log-store-access-key", "", "S3 access key `ID`")
	f.StringVar(&l.secretKeyFile, "log-store-secret-key-file", "", "`file` that contains the S3 secret key; or set "+logStoreSecretVariable)
}

// newBackend returns nil if no store is configured. It sends no request.
func (l *logStoreFlags) newBackend() (logstore.Backend, error) {
	path, isS3 := strings.CutPrefix(l.location, "s3://")
	switch {
	case isS3:
	case strings.Contains(l.location, "://"):
		return nil, newExitError(exitUsage, "--log-store takes a directory or s3://BUCKET/PREFIX; put the URL of an S3 server in --log-store-endpoint")
	case *l != logStoreFlags{location: l.location}:
		return nil, newExitError(exitUsage, "the --log-store-… flags need --log-store s3://BUCKET/PREFIX")
	case l.location == "":
		return nil, nil
	default:
		directory, err := filepath.Abs(l.location)
		return logstore.Directory(directory), err
	}
	secret := task.Secret{File: l.secretKeyFile}
	if secret.File == "" {
		secret.Env = logStoreSecretVariable
	}
	config := s3store.Config{Endpoint: l.endpoint, Region: l.region, AccessKey: l.accessKey}
	config.Bucket, config.Prefix, _ = strings.Cut(path, "/")
	if l.accessKey == "" || secret.File == "" && os.Getenv(secret.Env) == "" || strings.Contains(path, "@") {
		return nil, newExitError(exitUsage, "an S3 --log-store takes its credentials from --log-store-access-key, and %s or --log-store-secret-key-file", logStoreSecretVariable)
	}
	var err error
	if config.SecretKey, err = secret.Read(); err != nil {
		return nil, newExitError(exitUsage, "--log-store-secret-key-file: %w", err)
	}
	backend, err := s3store.New(config)
	if err != nil {
		return nil, newExitError(exitUsage, "--log-store: %s", strings.TrimPrefix(err.Error(), "s3store: "))
	}
	return backend, nil
}

// newLogStore returns nil if backend is nil.
func newLogStore(backend logstore.Backend, namespace string) (*logstore.Store, error) {
	if backend == nil {
		return nil, nil
	}
	store, err := logstore.New(backend, namespace)
	if err != nil {
		return nil, exitError{err, exitUsage}
	}
	return store, nil
}

// createLogStoreDirectory lets a runner fail at its start, instead of at each upload.
func createLogStoreDirectory(backend logstore.Backend) error {
	if directory, ok := backend.(logstore.Directory); ok {
		if err := os.MkdirAll(string(directory), 0o700); err != nil {
			return fmt.Errorf("--log-store: %w", err)
		}
	}
	return nil
}

// newMemberLogHandler serves the runner's logs to the other members, whose TLS certificates replace the token.
func newMemberLogHandler(server *httpServer) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /logs/", func(w http.ResponseWriter, r *http.Request) {
		r = r.Clone(r.Context())
		r.Header.Set("Authorization", "Bearer "+server.token)
		server.mux.ServeHTTP(w, r)
	})
	return mux
}

// newAlertLogConfig returns the sources of the logs in a runner's alerts. shared and cluster can be nil.
func newAlertLogConfig(local *runlog.Store, shared *logstore.Store, server *httpServer, cluster *standalone.Cluster) (*alert.LogConfig, error) {
	config := &alert.LogConfig{Sources: []logclient.Source{local}, Token: func(logURL string) string {
		if token := findLocalToken(logURL); token != "" {
			return token
		}
		return server.token
	}}
	if shared != nil {
		config.Shared = shared
	}
	if cluster == nil {
		return config, nil
	}
	urls, err := cluster.ListHandlerURLs()
	if err != nil {
		return nil, err
	}
	tls, err := cluster.NewClientTLS()
	for _, url := range urls {
		config.Sources = append(config.Sources, logclient.Client{URL: url + "/logs", Transport: &http.Transport{TLSClientConfig: tls, DisableKeepAlives: true}})
	}
	return config, err
}
