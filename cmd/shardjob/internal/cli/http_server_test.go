package cli

import (
	"net/netip"
	"testing"
)

func TestTheAdvertisedHostIsARoutableAddressOrTheHostName(t *testing.T) {
	t.Parallel()
	for want, texts := range map[string][]string{
		"10.1.2.3": {"fe80::1", "::ffff:10.1.2.3"},
		"fd00::7":  {"127.0.0.1", "fd00::7"},
		"billing":  {"127.0.1.1", "::1"},
	} {
		var addresses []netip.Addr
		for _, text := range texts {
			addresses = append(addresses, netip.MustParseAddr(text))
		}
		if got := selectAdvertisedHost("billing", addresses); got != want {
			t.Errorf("%v: got %q, want %q", texts, got, want)
		}
	}
}
