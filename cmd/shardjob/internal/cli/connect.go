package cli

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/backoff"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/standalone"
	"github.com/shardjob/shardjob/task"
)

const defaultNamespace = "default"

// connectionFlags are the flags that select an etcd cluster and a namespace.
type connectionFlags struct {
	spec              clientv3.ConfigSpec
	secure            clientv3.SecureConfig
	auth              clientv3.AuthConfig
	passwordFile      string
	clusterSecretFile string
	namespace         string
	maxTxnOps         int
	quotaBytes        int64
	actor             string
	// certificateName is the common name of --cert, once etcd has requested that certificate.
	certificateName atomic.Pointer[string]
	// isDiscovered is set once spec has the endpoint of the local runner.
	isDiscovered bool
}

func (c *connectionFlags) addFlags(f *pflag.FlagSet) {
	f.StringSliceVar(&c.spec.Endpoints, "endpoints", nil, "etcd endpoints, as host:port,… (default: the runner on this machine)")
	f.StringVarP(&c.namespace, "namespace", "n", "", `namespace (default "default", or that of the runner on this machine)`)
	f.StringVar(&c.secure.Cacert, "cacert", "", "CA bundle that verifies etcd's certificate")
	f.StringVar(&c.secure.Cert, "cert", "", "TLS client certificate file")
	f.StringVar(&c.secure.Key, "key", "", "TLS client key file")
	f.BoolVar(&c.secure.InsecureTransport, "insecure-transport", true, "disable TLS unless an endpoint or another flag requires it")
	f.BoolVar(&c.secure.InsecureSkipVerify, "insecure-skip-tls-verify", false, "skip verification of etcd's certificate")
	f.StringVar(&c.auth.Username, "user", "", "etcd user, as name or name:password")
	f.StringVar(&c.auth.Password, "password", "", "the user's password; prefer SHARDJOB_PASSWORD or --password-file")
	f.StringVar(&c.passwordFile, "password-file", "", "file that contains the user's password")
	f.StringVar(&c.clusterSecretFile, "cluster-secret-file", "", "file that contains the shared secret of an embedded etcd cluster; or set "+clusterSecretVariable)
	f.StringVar(&c.auth.Token, "auth-jwt-token", "", "JWT to authenticate with, instead of --user")
	addDurationFlag(f, &c.spec.DialTimeout, "dial-timeout", 3*time.Second, "timeout for etcd's first response")
	addDurationFlag(f, &c.spec.KeepAliveTime, "keepalive-time", 10*time.Second, "interval between keepalive pings on an idle connection")
	addDurationFlag(f, &c.spec.KeepAliveTimeout, "keepalive-timeout", 5*time.Second, "timeout for a keepalive ping")
	f.IntVar(&c.maxTxnOps, "max-txn-ops", 0, "etcd's own --max-txn-ops, if that is below 128")
	f.Var((*sizeFlag)(&c.quotaBytes), "etcd-quota", "quota of the embedded etcd, or --quota-backend-bytes of an etcd before 3.6 (default 2GiB)")
}

func (c *connectionFlags) buildClientConfig() (*clientv3.Config, error) {
	spec, auth := c.spec, c.auth
	spec.Secure, spec.Auth, spec.Endpoints = &c.secure, &auth, nil
	secret, err := c.readClusterSecret()
	if err != nil {
		return nil, err
	}
	for endpoint := range strings.FieldsSeq(strings.Join(c.spec.Endpoints, " ")) {
		endpoint = strings.TrimSuffix(endpoint, "/")
		if _, _, err := net.SplitHostPort(endpoint); err != nil && !strings.ContainsAny(endpoint, ":/") {
			endpoint += cmp.Or(textIf(secret != "", ":2380"), ":2379")
		}
		spec.Endpoints = append(spec.Endpoints, endpoint)
	}
	if c.passwordFile != "" {
		if auth.Password, err = (task.Secret{File: c.passwordFile}).Read(); err != nil {
			return nil, newExitError(exitUsage, "--password-file: %w", err)
		}
	}
	if auth.Password == "" {
		auth.Username, auth.Password, _ = strings.Cut(auth.Username, ":")
	}
	switch {
	case (auth.Username == "") != (auth.Password == ""):
		return nil, newExitError(exitUsage, "--user must be set together with SHARDJOB_PASSWORD, --password-file or --password")
	case len(spec.Endpoints) == 0:
		return nil, newExitError(exitUsage, "--endpoints is empty")
	}
	config, err := clientv3.NewClientConfig(&spec, zap.NewNop())
	if err != nil {
		return nil, newExitError(exitUsage, "--cacert, --cert or --key: %w", err)
	}
	switch {
	case c.isDiscovered || strings.HasPrefix(spec.Endpoints[0], "unix://"): // a member's local socket and --etcd-port have no TLS
		config.TLS = nil
	case secret != "":
		if config.TLS, err = (standalone.Credentials{Secret: secret}).NewClientTLS(); err != nil {
			return nil, exitError{err, exitUsage}
		}
	}
	if config.TLS != nil && secret == "" && config.TLS.GetClientCertificate != nil {
		c.trackCertificateName(config.TLS)
	}
	config.Logger = zap.NewNop()
	return config, nil
}

// trackCertificateName makes config set c.certificateName. etcd requests a client certificate only if it verifies it.
func (c *connectionFlags) trackCertificateName(config *tls.Config) {
	loadCertificate := config.GetClientCertificate
	config.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		certificate, err := loadCertificate(request)
		if err == nil && certificate != nil && certificate.Leaf != nil {
			c.certificateName.Store(&certificate.Leaf.Subject.CommonName)
		}
		return certificate, err
	}
}

// dial returns a client once etcd has responded. Without --endpoints it dials the local runner's etcd.
func (c *connectionFlags) dial(ctx context.Context) (*clientv3.Client, error) {
	if len(c.spec.Endpoints) == 0 {
		runner, err := findLocalRunner(c.namespace)
		if err != nil {
			return nil, err
		}
		c.spec.Endpoints, c.namespace, c.isDiscovered = runner.Endpoints, runner.Namespace, true
	}
	c.namespace = cmp.Or(c.namespace, defaultNamespace)
	config, err := c.buildClientConfig()
	if err != nil {
		return nil, err
	}
	// clientv3 reports a refused connection or a failed handshake as a plain timeout, so record the RPC error.
	var cause atomic.Pointer[status.Status]
	config.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			err := invoke(ctx, method, req, reply, cc, opts...)
			if err != nil {
				cause.Store(status.Convert(err))
			}
			return err
		})}
	client, err := clientv3.New(*config)
	if err == nil {
		dialCtx, cancel := context.WithTimeout(ctx, cmp.Or(config.DialTimeout, time.Minute))
		defer cancel()
		// A permission error also proves reachability: the user may have access to other keys only.
		if _, err = client.Get(dialCtx, "/shardjob/"); !isUnavailableError(err) && !errors.Is(err, rpctypes.ErrUserEmpty) {
			return client, nil
		}
		defer client.Close()
		dialCause := cause.Load()
		if reason := describeMissingQuorum(ctx, client); reason != "" {
			return nil, newExitError(exitUnreachable, "%s", reason)
		}
		cause.Store(dialCause)
	}
	address := strings.Join(config.Endpoints, ",")
	if isUnavailableError(err) {
		return nil, newExitError(exitUnreachable, "etcd at %s did not respond within %v: %s", address, config.DialTimeout, cmp.Or(cause.Load().Message(), err.Error()))
	}
	return nil, fmt.Errorf("etcd at %s: %w; check --user and its password", address, err)
}

// waitForEtcd dials every second while etcd is unreachable, and passes each such error to report.
func (c *connectionFlags) waitForEtcd(ctx context.Context, report func(error)) (*clientv3.Client, error) {
	for {
		client, err := c.dial(ctx)
		if getExitCode(err) != exitUnreachable {
			return client, err
		}
		if report(err); !backoff.Sleep(ctx, time.Second) {
			return nil, err
		}
	}
}

func isUnavailableError(err error) bool {
	if etcdErr, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		return etcdErr.Code() == codes.Unavailable
	}
	return errors.Is(err, context.DeadlineExceeded) || status.Code(err) == codes.Unavailable || status.Code(err) == codes.DeadlineExceeded
}

func (c *connectionFlags) newAdminClient(etcd *clientv3.Client) (*admin.Client, error) {
	client, err := admin.New(admin.Config{
		Etcd: etcd, Namespace: c.namespace, MaxTxnOps: c.maxTxnOps, EtcdQuotaBytes: c.quotaBytes,
		Actor: c.actor, CertificateName: *cmp.Or(c.certificateName.Load(), new("")),
	})
	if err != nil {
		return nil, exitError{err, exitUsage}
	}
	return client, nil
}

// commandFunc implements a command that requires etcd.
type commandFunc func(ctx context.Context, client *admin.Client, args []string) error

// withClient returns a RunE function that calls run with a client of the namespace.
func (a *app) withClient(run commandFunc) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		etcd, err := a.dial(cmd.Context())
		if err != nil {
			return err
		}
		defer etcd.Close()
		client, err := a.newAdminClient(etcd)
		if err != nil {
			return err
		}
		return run(cmd.Context(), client, args)
	}
}

// newEtcdCommand returns a command that requires etcd.
func (a *app) newEtcdCommand(use, short string, run commandFunc) *cobra.Command {
	return newCommand(use, short, a.withClient(run))
}

// emptyNamespaceHint is appended to the name of a namespace without jobs, which is usually a wrong --namespace.
const emptyNamespaceHint = `, which has none; choose one of "shardjob namespaces" with --namespace`

// newJobCommand returns a command whose first argument is a job name, with completion and spelling suggestions.
func (a *app) newJobCommand(use, short string, run commandFunc) *cobra.Command {
	cmd := a.newEtcdCommand(use, short, func(ctx context.Context, client *admin.Client, args []string) error {
		err := run(ctx, client, args)
		if errors.Is(err, admin.ErrNoJob) && len(args) > 0 {
			if names, listErr := client.JobNames(ctx); listErr == nil && !slices.Contains(names, args[0]) {
				hint := cmp.Or(textIf(len(names) == 0, emptyNamespaceHint), human.FormatSuggestion(args[0], names), `; "shardjob jobs" lists them`)
				return fmt.Errorf("%w in namespace %q%s", err, client.Namespace(), hint)
			}
		}
		return err
	})
	cmd.ValidArgsFunction = a.completeNames((*admin.Client).JobNames)
	return cmd
}

// newZonedCommand returns a job command that reads the job, and parses its time flags in the job's zone.
func (a *app) newZonedCommand(use, short string, run func(ctx context.Context, client *admin.Client, job admin.Job, c *timeCodec) error) (cmd *cobra.Command) {
	return a.newJobCommand(use, short, func(ctx context.Context, client *admin.Client, args []string) error {
		job, err := client.Job(ctx, args[0])
		if err != nil {
			return err
		}
		c, err := a.newTimeCodec(getJobZone(job))
		if err != nil {
			return err
		}
		if err := c.parseFlags(cmd.Flags()); err != nil {
			return err
		}
		return run(ctx, client, job, c)
	})
}

// completeNames completes the first argument from the names that list reads from etcd.
func (a *app) completeNames(list func(*admin.Client, context.Context) ([]string, error)) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) (names []string, _ cobra.ShellCompDirective) {
		if len(args) == 0 && readEnvironment(cmd) == nil {
			// Shell completion cannot display an error, so a failure yields no candidates.
			_ = a.withClient(func(ctx context.Context, client *admin.Client, _ []string) (err error) {
				names, err = list(client, ctx)
				return err
			})(cmd, nil)
		}
		return slices.DeleteFunc(names, func(name string) bool {
			return !strings.HasPrefix(name, prefix) || strings.ContainsFunc(name, isControlRune)
		}), cobra.ShellCompDirectiveNoFileComp
	}
}
