package testbed

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// Certs is a certificate authority for one test.
type Certs struct {
	CAFile string
	Server Identity // for servers
	Root   Identity // for the etcd user root

	t  testing.TB
	ca tls.Certificate
}

// Identity is a certificate and its key, valid for a client or for a server on
// loopback.
type Identity struct {
	CertFile, KeyFile string
	TLS               *tls.Config // presents this certificate and trusts the CA
}

// NewCerts creates a certificate authority.
func NewCerts(t testing.TB) *Certs {
	t.Helper()
	c := &Certs{t: t}
	var files Identity
	c.ca, files = c.sign(&x509.Certificate{
		Subject:               pkix.Name{CommonName: "testbed authority"},
		KeyUsage:              x509.KeyUsageCertSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
	})
	c.CAFile = files.CertFile
	c.Server, c.Root = c.Issue("server"), c.Issue("root")
	return c
}

// Issue creates a certificate. etcd uses commonName as the user name.
func (c *Certs) Issue(commonName string) Identity {
	c.t.Helper()
	cert, identity := c.sign(&x509.Certificate{
		Subject:     pkix.Name{CommonName: commonName},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		DNSNames:    []string{"localhost"},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	})
	identity.TLS = &tls.Config{Certificates: []tls.Certificate{cert}, RootCAs: x509.NewCertPool()}
	identity.TLS.RootCAs.AddCert(c.ca.Leaf)
	return identity
}

// sign generates a key for template and writes both to files. The first certificate is self-signed.
func (c *Certs) sign(template *x509.Certificate) (tls.Certificate, Identity) {
	t := c.t
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	requireNoError(t, "generate a key", err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	requireNoError(t, "encode a key", err)

	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(0, 1, 0)
	signer := c.ca
	if signer.Leaf == nil {
		signer = tls.Certificate{Leaf: template, PrivateKey: key}
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, key.Public(), signer.PrivateKey)
	requireNoError(t, "sign a certificate", err)

	dir := t.TempDir()
	write := func(name, kind string, der []byte) string {
		path := filepath.Join(dir, name)
		requireNoError(t, "write "+name, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	files := Identity{CertFile: write("cert.pem", "CERTIFICATE", certDER), KeyFile: write("key.pem", "PRIVATE KEY", keyDER)}
	cert, err := tls.LoadX509KeyPair(files.CertFile, files.KeyFile)
	requireNoError(t, "load a certificate", err)
	return cert, files
}
