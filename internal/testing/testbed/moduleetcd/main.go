// Moduleetcd is the etcd server of the version in go.mod, for tests on a
// machine that has only Go. It also does etcdutl's "snapshot restore".
package main

import (
	"flag"
	"log"
	"os"

	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/etcdmain"
	"go.uber.org/zap"
)

func main() {
	if len(os.Args) < 3 || os.Args[1] != "snapshot" || os.Args[2] != "restore" {
		etcdmain.Main(os.Args)
		return
	}
	var cfg snapshot.RestoreConfig
	flags := flag.NewFlagSet("snapshot restore", flag.ExitOnError)
	flags.StringVar(&cfg.Name, "name", "", "the member's name")
	flags.StringVar(&cfg.OutputDataDir, "data-dir", "", "the data directory to create")
	flags.StringVar(&cfg.InitialCluster, "initial-cluster", "", "every member's name and peer URL")
	flags.StringVar(&cfg.InitialClusterToken, "initial-cluster-token", "", "the cluster's token")
	flags.Uint64Var(&cfg.RevisionBump, "bump-revision", 0, "how much to add to the revision")
	flags.BoolVar(&cfg.MarkCompacted, "mark-compacted", false, "mark the new revision as compacted")
	peerURL := flags.String("initial-advertise-peer-urls", "", "the member's peer URL")
	_ = flags.Parse(os.Args[3:]) // exits on an error
	cfg.SnapshotPath, cfg.PeerURLs = flags.Arg(0), []string{*peerURL}
	if err := snapshot.NewV3(zap.NewNop()).Restore(cfg); err != nil {
		log.Fatal(err)
	}
}
