package cluster

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/testing/testbed"
)

// Key returns the etcd key with the given path in the namespace, such as "config/invoices/paused".
func (c *Cluster) Key(path string) string { return "/shardjob/" + c.Namespace + "/" + path }

// ConfigKey returns the etcd key of one setting of job.
func (c *Cluster) ConfigKey(job, name string) string { return c.Key("config/" + job + "/" + name) }

// PutKey writes the key with the given path, and returns the revision of the write.
func (c *Cluster) PutKey(path, value string) (revision int64) {
	c.T.Helper()
	return c.Must(c.Etcd.Put(c.T.Context(), c.Key(path), value)).Header.Revision
}

// PutConfig writes one setting of job without validation, as etcdctl does.
func (c *Cluster) PutConfig(job, name, value string) {
	c.T.Helper()
	c.PutKey("config/"+job+"/"+name, value)
}

// GetKeys reads the key with the given path, or the range that options select.
func (c *Cluster) GetKeys(path string, options ...clientv3.OpOption) (response *clientv3.GetResponse) {
	c.T.Helper()
	c.RetryCall("a read of "+path, func(ctx context.Context) (err error) {
		response, err = c.Etcd.Get(ctx, c.Key(path), options...)
		return err
	})
	return response
}

// CountKeys returns the number of keys whose path starts with prefix.
func (c *Cluster) CountKeys(prefix string) int64 {
	c.T.Helper()
	return c.GetKeys(prefix, clientv3.WithPrefix(), clientv3.WithCountOnly()).Count
}

// RetryCall retries an idempotent call, which can fail while the client reconnects. It also works in a test's cleanup.
func (c *Cluster) RetryCall(description string, call func(context.Context) error) {
	c.T.Helper()
	testbed.WaitUntilNoError(c.T, description, func() error {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		return call(ctx)
	})
}
