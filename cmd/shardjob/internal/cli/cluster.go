package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/human"
	"github.com/shardjob/shardjob/standalone"
	"github.com/shardjob/shardjob/task"
)

const clusterSecretVariable = "SHARDJOB_CLUSTER_SECRET"

// memberFlags make the embedded etcd a member of a cluster.
type memberFlags struct{ name, peers, listen string }

func (m *memberFlags) addFlags(f *pflag.FlagSet) {
	f.StringVar(&m.name, "member", "", "`name` of this runner's embedded etcd in --peers")
	f.StringVar(&m.peers, "peers", "", "all members of an embedded etcd cluster, as `NAME=HOST:PORT,…`")
	f.StringVar(&m.listen, "peer-listen", "", "local `address` for this member's entry in --peers (default: its port on all interfaces)")
}

// buildCluster returns nil for a runner that is not a member.
func (m *memberFlags) buildCluster(c *connectionFlags) (*standalone.Cluster, error) {
	switch {
	case *m == memberFlags{}:
		return nil, nil
	case m.name == "" || m.peers == "":
		return nil, newExitError(exitUsage, "--member and --peers must be set together")
	case len(c.spec.Endpoints) > 0:
		return nil, newExitError(exitUsage, "--member runs its own etcd, and cannot be combined with --endpoints or SHARDJOB_ENDPOINTS")
	}
	peers, err := standalone.ParsePeers(m.peers)
	if err != nil {
		return nil, newExitError(exitUsage, "--peers: %w", err)
	}
	secret, err := c.readClusterSecret()
	if err != nil {
		return nil, err
	}
	credentials := standalone.Credentials{Secret: secret, CertFile: c.secure.Cert, KeyFile: c.secure.Key, CAFile: c.secure.Cacert}
	if credentials == (standalone.Credentials{}) {
		return nil, newExitError(exitUsage, "--member needs --cluster-secret-file or %s, or else --cert, --key and --cacert; "+
			"generate one secret for all members with \"openssl rand -hex 32\"", clusterSecretVariable)
	}
	return &standalone.Cluster{Member: m.name, Peers: peers, Listen: m.listen, Credentials: credentials}, nil
}

// readClusterSecret returns "" if none is set.
func (c *connectionFlags) readClusterSecret() (string, error) {
	source := task.Secret{File: c.clusterSecretFile}
	if source.File == "" {
		if source.Env = clusterSecretVariable; os.Getenv(source.Env) == "" {
			return "", nil
		}
	}
	secret, err := source.Read()
	if err != nil {
		return "", newExitError(exitUsage, "--cluster-secret-file: %w", err)
	}
	return secret, nil
}

// describeMissingQuorum returns "" unless a member of etcd responds, and has no leader.
func describeMissingQuorum(ctx context.Context, etcd *clientv3.Client) string {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	members, err := admin.ListEtcdMembers(ctx, etcd)
	if err != nil || slices.ContainsFunc(members, func(m admin.EtcdMember) bool { return m.Leader }) {
		return ""
	}
	var names []string
	for _, member := range members {
		if !member.Joining {
			names = append(names, fmt.Sprintf("%s (%s)", member.Name, member.PeerURL))
		}
	}
	return fmt.Sprintf("etcd has no quorum, so no job runs: it needs %d of its members %s to reach each other", len(names)/2+1, strings.Join(names, ", "))
}

func (a *app) newMemberCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "member", Short: "List or remove the members of etcd"}
	list := newCommand("list", "List the members of etcd", func(cmd *cobra.Command, _ []string) error {
		return a.withEtcdMembers(cmd.Context(), func(_ *clientv3.Client, members []admin.EtcdMember) error {
			return a.out.printValue(members, func() {
				rows := [][]string{{"NAME", "ADDRESS", "STATE"}}
				for _, m := range members {
					rows = append(rows, []string{m.Name, m.PeerURL, cmp.Or(textIf(m.Leader, "leader"), textIf(m.Joining, "joining"), "voter")})
				}
				a.out.printTable(rows)
			})
		})
	})
	remove := newCommand("remove NAME", "Remove a member of etcd, so that another can replace it", func(cmd *cobra.Command, args []string) error {
		return a.withEtcdMembers(cmd.Context(), func(etcd *clientv3.Client, members []admin.EtcdMember) error {
			index := slices.IndexFunc(members, func(m admin.EtcdMember) bool { return m.Name == args[0] })
			if index < 0 {
				var names []string
				for _, m := range members {
					names = append(names, m.Name)
				}
				return newExitError(exitNotFound, "etcd has no member %q%s", args[0], human.FormatSuggestion(args[0], names))
			}
			client, err := a.newAdminClient(etcd)
			if err != nil {
				return err
			}
			if err := client.RemoveEtcdMember(cmd.Context(), members[index]); err != nil {
				return err
			}
			return a.out.printConfirmation("Removed member %s. Start its replacement on an empty data directory.", args[0])
		})
	})
	a.withAuditFlags(remove)
	cmd.AddCommand(list, remove)
	return cmd
}

func (a *app) withEtcdMembers(ctx context.Context, run func(*clientv3.Client, []admin.EtcdMember) error) error {
	etcd, err := a.dial(ctx)
	if err != nil {
		return err
	}
	defer etcd.Close()
	members, err := admin.ListEtcdMembers(ctx, etcd)
	if err != nil {
		return err
	}
	return run(etcd, members)
}
