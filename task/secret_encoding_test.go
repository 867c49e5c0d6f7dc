package task_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/shardjob/shardjob/task"
)

func TestSecretFileWithByteOrderMarkIsDecoded(t *testing.T) {
	t.Parallel()
	for encoding, data := range map[string]string{"UTF-8": "\ufeffkey\r\n", "UTF-16": "\xff\xfek\x00e\x00y\x00\r\x00\n\x00"} {
		path := filepath.Join(t.TempDir(), "secret")
		if err := os.WriteFile(path, []byte(data), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := (task.Secret{File: path}).Read(); got != "key" || err != nil {
			t.Errorf("%s: got %q, %v; want \"key\"", encoding, got, err)
		}
	}
}
