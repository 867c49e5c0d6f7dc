package testbed

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// Minio is an S3 server with one empty bucket.
type Minio struct{ URL, Bucket, AccessKey, SecretKey string }

// StartMinio starts a server without TLS.
func StartMinio(t testing.TB) *Minio {
	t.Helper()
	program, address, directory := RequireProgram(t, "minio"), ReserveAddr(t), t.TempDir()
	m := &Minio{URL: "http://" + address, Bucket: "logs", AccessKey: "tester", SecretKey: rand.Text()}
	dataDirectory := filepath.Join(directory, "data")
	requireNoError(t, "create the bucket", os.MkdirAll(filepath.Join(dataDirectory, m.Bucket), 0o700))
	cmd := exec.Command(program, "server", "--quiet", "--address", address, dataDirectory)
	cmd.Env = []string{
		"HOME=" + directory, "MINIO_ROOT_USER=" + m.AccessKey, "MINIO_ROOT_PASSWORD=" + m.SecretKey,
		"MINIO_BROWSER=off", "MINIO_UPDATE=off", "MINIO_CALLHOME_ENABLE=off",
	}
	StartProcess(t, cmd).waitUntilReady(func() error {
		response, err := http.Get(m.URL + "/minio/health/cluster")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("the health check has status %d", response.StatusCode)
		}
		return nil
	})
	return m
}
