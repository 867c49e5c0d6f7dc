package standalone

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"

	"github.com/shardjob/shardjob/internal/atomicfile"
)

// minSecretLength resists guessing by anyone who can connect, since the handshake shows them a signature.
const minSecretLength = 32

// Credentials authenticate a cluster's members and its remote clients to each other. Set either Secret or the three
// files. Whoever has them can read and write everything.
type Credentials struct {
	// Secret is random text of at least 32 characters, from which each process derives the same certificate authority.
	// White space around it is ignored.
	Secret string
	// CertFile and KeyFile are a PEM certificate and its key, and CAFile the authority that signed those of all
	// members and clients. A member's certificate is for its host, as both a server and a client.
	CertFile, KeyFile, CAFile string
}

// NewClientTLS returns the TLS settings with which a clientv3.Config connects to the addresses in [Cluster.Peers].
func (c Credentials) NewClientTLS() (*tls.Config, error) {
	id, err := c.loadIdentity("")
	if err != nil {
		return nil, err
	}
	return id.tls, nil
}

// identity is the credentials of one process.
type identity struct {
	tls *tls.Config // of both a server and a client
	// authority is a digest of the certificate authority.
	authority string
	// files has the paths that etcd's peer transport reads. With a Secret, writeFiles creates them from generated.
	files        transport.TLSInfo
	generated    []byte
	authorityPEM []byte
}

// loadIdentity returns the credentials of a member at host, or of a client if host is empty.
func (c Credentials) loadIdentity(host string) (id *identity, err error) {
	var certificate tls.Certificate
	switch secret := strings.TrimSpace(c.Secret); {
	case secret != "" && c.CertFile+c.KeyFile+c.CAFile != "":
		return nil, errors.New("set either the cluster's secret or its certificates, and not both")
	case secret == "" && (c.CertFile == "" || c.KeyFile == "" || c.CAFile == ""):
		return nil, errors.New("a cluster needs a shared secret, or a certificate with its key and its authority")
	case secret == "":
		id = &identity{files: transport.TLSInfo{CertFile: c.CertFile, KeyFile: c.KeyFile, TrustedCAFile: c.CAFile}}
		if id.authorityPEM, err = os.ReadFile(c.CAFile); err == nil {
			certificate, err = tls.LoadX509KeyPair(c.CertFile, c.KeyFile)
		}
	case len(secret) < minSecretLength:
		return nil, fmt.Errorf("the cluster's secret has %d characters, and needs at least %d; generate one with \"openssl rand -hex 32\"", len(secret), minSecretLength)
	default:
		if id, err = deriveIdentity(secret, host); err == nil {
			certificate, err = tls.X509KeyPair(id.generated, id.generated)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the cluster's credentials: %w", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(id.authorityPEM) {
		return nil, fmt.Errorf("%s has no PEM certificate", c.CAFile)
	}
	if err := verifyCertificate(certificate, roots, host); err != nil {
		return nil, fmt.Errorf("certificate %s cannot be used with the authority %s: %w", c.CertFile, c.CAFile, err)
	}
	id.authority = fmt.Sprintf("%.16x", sha256.Sum256(id.authorityPEM))
	id.tls = &tls.Config{
		Certificates: []tls.Certificate{certificate}, RootCAs: roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert, MinVersion: tls.VersionTLS13,
	}
	return id, nil
}

// verifyCertificate makes the checks that the peers will make, so that a mistake is reported where it can be fixed.
func verifyCertificate(certificate tls.Certificate, roots *x509.CertPool, host string) error {
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	for _, encoded := range certificate.Certificate[1:] {
		intermediate, err := x509.ParseCertificate(encoded)
		if err != nil {
			return err
		}
		options.Intermediates.AddCert(intermediate)
	}
	_, err := certificate.Leaf.Verify(options)
	if err == nil && host != "" {
		options.DNSName, options.KeyUsages[0] = host, x509.ExtKeyUsageServerAuth
		_, err = certificate.Leaf.Verify(options)
	}
	return err
}

// deriveIdentity issues a certificate with a new key. Its authority depends only on secret, since Ed25519 signatures
// are deterministic. Neither expires, so no clock can separate the members.
func deriveIdentity(secret, host string) (*identity, error) {
	seed, err := hkdf.Key(sha256.New, []byte(secret), nil, "shardjob cluster authority", ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	authorityKey, notBefore, notAfter := ed25519.NewKeyFromSeed(seed), time.Unix(0, 0), time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC)
	authority := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: "Shardjob cluster"}, NotBefore: notBefore, NotAfter: notAfter,
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	leaf := &x509.Certificate{
		Subject: pkix.Name{CommonName: "Shardjob"}, NotBefore: notBefore, NotAfter: notAfter, KeyUsage: x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
	}
	if ip := net.ParseIP(host); ip != nil {
		leaf.IPAddresses = []net.IP{ip}
	} else if host != "" {
		leaf.DNSNames = []string{host}
	}
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	authorityDER, authorityErr := x509.CreateCertificate(rand.Reader, authority, authority, authorityKey.Public(), authorityKey)
	leafDER, leafErr := x509.CreateCertificate(rand.Reader, leaf, authority, publicKey, authorityKey)
	keyDER, keyErr := x509.MarshalPKCS8PrivateKey(privateKey)
	encode := func(kind string, der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}) }
	return &identity{
		authorityPEM: encode("CERTIFICATE", authorityDER), generated: append(encode("CERTIFICATE", leafDER), encode("PRIVATE KEY", keyDER)...),
	}, errors.Join(authorityErr, leafErr, keyErr)
}

// writeFiles stores generated credentials in directory, which must be private.
func (id *identity) writeFiles(directory string) error {
	if id.generated == nil {
		return nil
	}
	pair, authority := filepath.Join(directory, "member.pem"), filepath.Join(directory, "authority.pem")
	id.files = transport.TLSInfo{CertFile: pair, KeyFile: pair, TrustedCAFile: authority}
	return errors.Join(atomicfile.Write(pair, id.generated), atomicfile.Write(authority, id.authorityPEM))
}
