package task_test

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shardjob/shardjob"
	"github.com/shardjob/shardjob/task"
)

type buffer struct{ strings.Builder }

func (*buffer) Close() error { return nil }

// maskReference is the reference implementation that the streaming writer must match.
func maskReference(text string, secrets []string) string {
	covered := make([]bool, len(text))
	for _, secret := range secrets {
		for index := range len(text) {
			if strings.HasPrefix(text[index:], secret) {
				copy(covered[index:], slices.Repeat([]bool{true}, len(secret)))
			}
		}
	}
	var out strings.Builder
	for index := range len(text) {
		if !covered[index] {
			out.WriteByte(text[index])
		} else if index == 0 || !covered[index-1] {
			out.WriteString("[secret]")
		}
	}
	return out.String()
}

func TestMaskingDoesNotDependOnHowOutputIsSplit(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	word := func(n int) (text string) {
		for range n {
			text += string("abc"[random.IntN(3)])
		}
		return text
	}
	for range 2000 {
		secrets, text := []string{word(1 + random.IntN(6)), word(2 + random.IntN(4))}, word(random.IntN(60))
		r := &task.Redactor{}
		r.Add(secrets[0])
		r.Add(secrets[1])
		var out buffer
		w := r.Writer(&out)
		for rest := text; rest != ""; {
			n := random.IntN(min(len(rest), 7) + 1)
			fmt.Fprint(w, rest[:n])
			rest = rest[n:]
		}
		w.Close()
		if want := maskReference(text, secrets); out.String() != want || r.String(text) != want {
			t.Fatalf("%q in %q: streamed %q, whole %q, want %q", secrets, text, out.String(), r.String(text), want)
		}
	}
}

func TestCommonFormsOfASecretAreMasked(t *testing.T) {
	t.Parallel()
	const secret = `p@ss "word"/1`
	r := &task.Redactor{}
	r.Add(secret)
	r.Add("{\nfirst-line-of-key\n}")
	r.Add("postgres://app:hunter%402@db/x")
	for _, pattern := range []string{
		url.QueryEscape(secret), `p@ss \"word\"/1`, base64.RawStdEncoding.EncodeToString([]byte(secret)), "first-line-of-key", "hunter@2",
	} {
		if got := r.String("{" + pattern + "}"); got != "{[secret]}" {
			t.Errorf("%s became %s", pattern, got)
		}
	}
	err := r.Error(fmt.Errorf("bad %s: %w", secret, io.EOF))
	if err.Error() != "bad [secret]: EOF" || !errors.Is(err, io.EOF) {
		t.Errorf("got %v", err)
	}

	var out buffer
	fmt.Fprint(r.Writer(&out), "a line\n")
	if out.String() != "a line\n" {
		t.Errorf("output that starts no secret was held back: %q", out.String())
	}
}

func TestReadingASecret(t *testing.T) {
	t.Setenv("TASK_TEST_SECRET", "from-env")
	path := filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(path, []byte("\ufefffrom-file\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for secret, want := range map[task.Secret]string{
		{Env: "TASK_TEST_SECRET"}: "from-env",
		{File: path}:              "from-file",
		{Env: "TASK_TEST_UNSET"}:  "TASK_TEST_UNSET should contain a secret",
		{Env: "$HOME"}:            "with no '$'",
		{File: path + "x"}:        "reading a secret",
		{Env: "A", File: path}:    "not from both",
		{}:                        "{env: NAME}",
	} {
		if value, err := secret.Read(); value != want && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%v gave %q, %v; want %q", secret, value, err, want)
		}
	}
}

func TestVariables(t *testing.T) {
	t.Parallel()
	ctx := task.WithFacts(t.Context(), map[string]string{"input": "x", "item": "9"})
	variables, err := task.Environment{}.Variables(ctx, &shardjob.Shard{Item: 1}, task.NewRedactor())
	if err != nil || !slices.Contains(variables, "SHARDJOB_INPUT=x") || !slices.Contains(variables, "SHARDJOB_ITEM=1") {
		t.Errorf("got %q, %v", variables, err)
	}
	for parameter, want := range map[string]string{"a\x00": "NUL", strings.Repeat("a", 200<<10): "the limit is"} {
		_, err := task.Environment{}.Variables(ctx, &shardjob.Shard{Parameter: parameter}, task.NewRedactor())
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
