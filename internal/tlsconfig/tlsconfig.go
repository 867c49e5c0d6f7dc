// Package tlsconfig builds a client's TLS config from a CA file.
package tlsconfig

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
)

// Load returns a config that trusts the PEM certificates in caFile, or the system's if caFile is empty.
func Load(caFile string) (*tls.Config, error) {
	if caFile == "" {
		return &tls.Config{}, nil
	}
	pem, err := os.ReadFile(caFile)
	if err != nil {
		return nil, fmt.Errorf("reading the CA file: %w", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("the CA file %s contains no PEM certificate", caFile)
	}
	return &tls.Config{RootCAs: roots}, nil
}
