package bench

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// usage has cumulative resource counters.
type usage struct {
	commits, bytes     float64 // of the store: raft proposals or transactions, and its write-ahead log
	trims, compactions float64 // of etcd: ranges deleted, and compactions done
	cpu                float64 // busy seconds of the whole machine
	at                 time.Time
}

type store struct {
	endpoints    []string
	readCounters func() usage
}

func (s store) measureUsage(b testing.TB) usage {
	u := s.readCounters()
	u.at = time.Now()
	stat, err := os.ReadFile("/proc/stat")
	requireNoError(b, err)
	var user, nice, system, idle, wait, irq, soft float64
	_, err = fmt.Sscanf(string(stat), "cpu %f %f %f %f %f %f %f", &user, &nice, &system, &idle, &wait, &irq, &soft)
	requireNoError(b, err)
	u.cpu = (user + nice + system + irq + soft) / 100
	return u
}

func startStore(b testing.TB, system string) store {
	if system == "river" || system == "dbos" {
		return startPostgres(b)
	}
	return startEtcd(b)
}

// startEtcd compacts every 10 s, so that even a short trial includes the cost of compaction.
func startEtcd(b testing.TB) store {
	options := testbed.Options{
		Members: *members, Fsync: true, PeerProxies: *delay > 0,
		Flags: []string{"--auto-compaction-retention=10s", "--heartbeat-interval=100", "--election-timeout=1000", "--enable-pprof"},
	}
	cluster := testbed.StartCluster(b, options)
	s := store{endpoints: cluster.Endpoints()}
	for i, member := range cluster.Members {
		if *delay > 0 {
			member.DelayPeers(*delay)
			proxy := testbed.NewProxy(b, member.Endpoint)
			proxy.Delay(*delay)
			s.endpoints[i] = proxy.Addr()
		}
	}
	s.readCounters = func() usage {
		metrics := cluster.Members[0].ReadMetrics()
		return usage{
			commits: metrics["etcd_server_proposals_committed_total"], bytes: metrics["etcd_disk_wal_write_bytes_total"],
			trims: metrics["etcd_mvcc_delete_total"], compactions: metrics["etcd_debugging_mvcc_db_compaction_total_duration_milliseconds_count"],
		}
	}
	return s
}

func startPostgres(b testing.TB) store {
	url := testbed.StartPostgres(b, "--fsync=on", "--full_page_writes=on", "--shared_buffers=2GB", "--max_wal_size=8GB", "--autovacuum_naptime=10s")
	return store{endpoints: []string{url}, readCounters: func() (u usage) {
		conn, err := pgx.Connect(b.Context(), url)
		requireNoError(b, err)
		defer conn.Close(b.Context())
		const query = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::float8, (pg_current_wal_lsn() - '0/0')::float8"
		requireNoError(b, conn.QueryRow(b.Context(), query).Scan(&u.commits, &u.bytes))
		return u
	}}
}

func requireNoError(b testing.TB, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}
