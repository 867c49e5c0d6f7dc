// Package registry has the table of a namespace's key prefixes, its config, servers and requests, and their watch
// cache. Packages itemstore and ledger have the items and the results. docs/keyspace.md describes the keys.
//
// Services use package shardjob and operators' tools use package admin. This package is what
// those two share, and its API can change with any release.
package registry

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
)

// Registry accesses the keys of one namespace.
type Registry struct {
	// KV is the namespace's transport, for packages that own their own keys.
	KV       *etcdkv.Client
	Prefixes Prefixes
	// Actor is set for an operator's registry, whose commands are audited. It is nil for an instance or an application.
	Actor *Actor

	namespace        string
	entriesUntilTrim atomic.Int64 // see TrimAuditLogIfDue
}

// New returns the registry of a namespace, without any RPC. A maxTxnOps of zero means etcd's default.
func New(client *clientv3.Client, namespace string, maxTxnOps int) (*Registry, error) {
	prefixes := newPrefixes(namespace)
	kv, err := etcdkv.New(client, prefixes.Namespace, maxTxnOps)
	if err != nil {
		return nil, err
	}
	if err := record.CheckName(namespace); err != nil {
		return nil, fmt.Errorf("namespace %q %w", record.TruncateText(namespace, 50), err)
	}
	r := &Registry{KV: kv, namespace: namespace, Prefixes: prefixes}
	r.entriesUntilTrim.Store(1 + rand.Int64N(auditTrimInterval))
	return r, nil
}

// Namespace returns the registry's namespace.
func (r *Registry) Namespace() string { return r.namespace }
