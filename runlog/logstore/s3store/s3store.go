// Package s3store is a [logstore.Backend] in a bucket of Amazon S3 or of a compatible server.
package s3store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"net/http"
	"net/url"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/shardjob/shardjob/runlog/logstore"
)

// Config selects a bucket. Bucket, AccessKey and SecretKey are required: no other source of credentials is used.
type Config struct {
	// Endpoint is the server's http or https URL, without a path. Empty: Amazon S3.
	Endpoint string
	// Region is the bucket's region. Empty: the server is asked.
	Region string
	// Bucket must exist. Prefix is an optional path within it.
	Bucket, Prefix       string
	AccessKey, SecretKey string
	// Transport configures a proxy or a private CA. Nil: the proxy of the environment and the system's CAs.
	Transport http.RoundTripper
}

// Backend is a [logstore.Backend].
type Backend struct {
	client minio.Core
	bucket string
	prefix string // empty, or ends in a slash
}

// New validates config. It sends no request.
func New(config Config) (*Backend, error) {
	endpoint, err := url.Parse(cmp.Or(config.Endpoint, "https://s3.amazonaws.com"))
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" ||
		endpoint.User != nil || strings.Trim(endpoint.Path, "/") != "" || endpoint.RawQuery != "" {
		return nil, errors.New("s3store: the endpoint must be an http:// or https:// URL without credentials, a path or a query")
	}
	if err := s3utils.CheckValidBucketName(config.Bucket); err != nil {
		return nil, fmt.Errorf("s3store: bucket %q: %w", config.Bucket, err)
	}
	if config.AccessKey == "" || config.SecretKey == "" {
		return nil, errors.New("s3store: the access key and the secret key are both required")
	}
	prefix := strings.Trim(config.Prefix, "/")
	if prefix != "" {
		if prefix == "." || !fs.ValidPath(prefix) {
			return nil, fmt.Errorf(`s3store: the prefix %q has an element that is empty, "." or ".."`, config.Prefix)
		}
		prefix += "/"
	}
	client, err := minio.New(endpoint.Host, &minio.Options{
		Creds:  credentials.NewStaticV4(config.AccessKey, config.SecretKey, ""),
		Secure: endpoint.Scheme == "https", Region: config.Region, Transport: config.Transport,
		MaxRetries: 3, // the uploader retries without limit, and a reader must fail soon
	})
	if err != nil {
		return nil, fmt.Errorf("s3store: %w", err)
	}
	return &Backend{minio.Core{Client: client}, config.Bucket, prefix}, nil
}

// wrapError returns nil for nil.
func (b *Backend) wrapError(err error) error {
	if err == nil {
		return nil
	}
	if minio.ToErrorResponse(err).Code == minio.NoSuchKey {
		err = fs.ErrNotExist
	}
	return fmt.Errorf("bucket %s at %s: %w", b.bucket, b.client.EndpointURL().Host, err)
}

// Put implements [logstore.Backend]. It makes no multipart upload, whose parts would remain after a crash.
func (b *Backend) Put(ctx context.Context, key string, body io.Reader, size int64) error {
	_, err := b.client.Client.PutObject(ctx, b.bucket, b.prefix+key, body, size, minio.PutObjectOptions{
		ContentType: "text/plain; charset=utf-8", DisableMultipart: true,
	})
	return b.wrapError(err)
}

// Open implements [logstore.Backend].
func (b *Backend) Open(ctx context.Context, key string, offset int64) (io.ReadCloser, error) {
	var options minio.GetObjectOptions
	if offset > 0 {
		if err := options.SetRange(offset, 0); err != nil {
			return nil, b.wrapError(err)
		}
	}
	body, _, _, err := b.client.GetObject(ctx, b.bucket, b.prefix+key, options)
	return body, b.wrapError(err)
}

// List implements [logstore.Backend].
func (b *Backend) List(ctx context.Context, prefix string) iter.Seq2[logstore.Object, error] {
	return func(yield func(logstore.Object, error) bool) {
		for info := range b.client.ListObjectsIter(ctx, b.bucket, minio.ListObjectsOptions{Prefix: b.prefix + prefix, Recursive: true}) {
			object := logstore.Object{Key: strings.TrimPrefix(info.Key, b.prefix), Size: info.Size, Modified: info.LastModified}
			if !yield(object, b.wrapError(info.Err)) || info.Err != nil {
				return
			}
		}
		if ctx.Err() != nil { // ListObjectsIter then ends without an error
			yield(logstore.Object{}, b.wrapError(ctx.Err()))
		}
	}
}

// Delete implements [logstore.Backend].
func (b *Backend) Delete(ctx context.Context, key string) error {
	return b.wrapError(b.client.RemoveObject(ctx, b.bucket, b.prefix+key, minio.RemoveObjectOptions{}))
}
