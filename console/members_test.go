package console

import (
	"net"
	"slices"
	"testing"
)

func TestMembersWithoutAnEndpointAreProbedByTheirURLs(t *testing.T) {
	t.Parallel()
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	open, closed := "https://"+listener.Addr().String(), "https://127.0.0.1:0" // nothing can listen on port 0
	for _, test := range []struct {
		name        string
		urls        []string
		isEtcdLocal bool
		want        []memberHealth
	}{
		{"one is down", []string{open, closed}, true, []memberHealth{memberListening, memberUnreachable}},
		{"the console is outside their network", []string{closed, closed}, true, []memberHealth{memberUnknown, memberUnknown}},
		{"the addresses are of another host's loopback", []string{open, closed}, false, []memberHealth{memberUnknown, memberUnknown}},
	} {
		var members []etcdMember
		for _, url := range test.urls {
			members = append(members, etcdMember{URLs: []string{url}, Health: memberUnknown})
		}
		probeAdvertisedURLs(t.Context(), members, test.isEtcdLocal)
		if got := []memberHealth{members[0].Health, members[1].Health}; !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", test.name, got, test.want)
		}
	}
}
