package cli

import (
	"crypto/x509"

	"golang.org/x/crypto/x509roots/fallback/bundle"
)

// setFallbackRoots lets tasks and alerts verify servers on a system without root certificates, such as an image with
// no base. Importing package fallback would do that too, but would slow the start of every command.
func setFallbackRoots() error {
	pool := x509.NewCertPool()
	for root := range bundle.Roots() {
		certificate, err := x509.ParseCertificate(root.Certificate)
		if err != nil {
			return err
		}
		pool.AddCertWithConstraint(certificate, root.Constraint)
	}
	x509.SetFallbackRoots(pool)
	return nil
}
