package standalone

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/server/v3/storage/datadir"

	"github.com/shardjob/shardjob/internal/model/record"
)

const (
	defaultPeerPort = "2380"
	maxMembers      = 7
)

// Cluster makes a Server one member of a replicated etcd. With three members, any one can fail.
//
// Start each member with the same Peers. If one has the data of a Server that ran alone, the others join it. If none
// has any data, the cluster forms once all of them are running.
type Cluster struct {
	// Member is this member's name in Peers.
	Member string
	// Peers has the address of each member, including this one, as "host", "host:port" or "https://host:port". The
	// default port is 2380. A member serves both its peers and remote clients there, over mutual TLS.
	Peers map[string]string
	// Listen is the local "host:port" for that address. Empty: its port on all interfaces, unless it is a loopback
	// address.
	Listen string
	// Handler serves requests from the holders of the cluster's credentials, at that address. [Cluster.ListHandlerURLs]
	// has the URLs. Nil: none are served.
	Handler http.Handler

	Credentials
}

// ListHandlerURLs returns the base URL of each other member's Handler.
func (c *Cluster) ListHandlerURLs() (urls []string, err error) {
	normalized, err := c.normalize()
	if err != nil {
		return nil, err
	}
	for name, peerURL := range normalized.Peers {
		if name != normalized.Member {
			urls = append(urls, peerURL+handlerPath)
		}
	}
	return urls, nil
}

// ParsePeers parses "name=address,name=address" as [Cluster.Peers].
func ParsePeers(text string) (map[string]string, error) {
	peers := map[string]string{}
	for entry := range strings.SplitSeq(text, ",") {
		name, address, hasAddress := strings.Cut(entry, "=")
		switch name = strings.TrimSpace(name); {
		case name == "" && !hasAddress: // a trailing comma
		case !hasAddress:
			return nil, fmt.Errorf("peer %q is not NAME=ADDRESS, such as a=10.0.0.1:2380", name)
		case peers[name] != "":
			return nil, fmt.Errorf("peer %q is listed twice", name)
		default:
			peers[name] = strings.TrimSpace(address)
		}
	}
	return peers, nil
}

// normalize validates c, and returns a copy in which each peer is "https://host:port" and Listen is set.
func (c Cluster) normalize() (*Cluster, error) {
	peers, names := map[string]string{}, map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(c.Peers)) {
		if err := record.CheckName(name); err != nil {
			return nil, fmt.Errorf("peer %q: the name %w", name, err)
		}
		peerURL, err := normalizePeerURL(c.Peers[name])
		if err != nil {
			return nil, fmt.Errorf("peer %q: %w", name, err)
		}
		if other := names[peerURL]; other != "" {
			return nil, fmt.Errorf("peers %q and %q have the same address %s", other, name, peerURL)
		}
		peers[name], names[peerURL] = peerURL, name
	}
	switch c.Peers = peers; {
	case peers[c.Member] == "":
		return nil, fmt.Errorf("member %q is not among the peers %q, which must include it", c.Member, slices.Sorted(maps.Keys(peers)))
	case len(peers) == 2:
		return nil, errors.New("two members stop when either fails; list three, or run one alone")
	case len(peers) > maxMembers:
		return nil, fmt.Errorf("%d peers are over the limit of %d; connect further processes as clients", len(peers), maxMembers)
	}
	address := c.getURL()
	defaultListen := ":" + address.Port()
	if host := address.Hostname(); host == "localhost" || net.ParseIP(host).IsLoopback() {
		defaultListen = address.Host
	}
	c.Listen = cmp.Or(c.Listen, defaultListen)
	return &c, nil
}

func normalizePeerURL(address string) (string, error) {
	text := strings.ToLower(strings.TrimSuffix(strings.TrimSpace(address), "/"))
	if strings.HasPrefix(text, "http://") {
		return "", fmt.Errorf("address %q is not encrypted; use https:// or no scheme", address)
	}
	text = strings.TrimPrefix(text, "https://")
	parsed, err := url.Parse("https://" + text)
	if err != nil || parsed.Host != text || parsed.Hostname() == "" || net.ParseIP(parsed.Hostname()).IsUnspecified() {
		return "", fmt.Errorf("address %q is not a host and port at which the other members reach it, such as 10.0.0.1:2380", address)
	}
	port := cmp.Or(parsed.Port(), defaultPeerPort)
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return "", fmt.Errorf("address %q does not have a port from 1 to 65535", address)
	}
	return "https://" + net.JoinHostPort(parsed.Hostname(), port), nil
}

// getURL returns the member's own address. c must be normalized.
func (c *Cluster) getURL() *url.URL {
	return &url.URL{Scheme: "https", Host: strings.TrimPrefix(c.Peers[c.Member], "https://")}
}

// membership is the file that marks a data directory as a cluster member's.
type membership struct {
	// ClusterID is random. etcd's own id is the same for all servers that began alone.
	ClusterID string `json:"cluster_id"`
	Member    string `json:"member"`
	URL       string `json:"url"`
	// Authority identifies the credentials with which the member last started.
	Authority string `json:"authority"`
	// IsOnlyMember is set from the creation of the cluster until the first attempt to add another member. Until then
	// no other process depends on Member and URL, so a mistake in them can be corrected.
	IsOnlyMember bool `json:"is_only_member,omitzero"`
}

func getMembershipPath(dataDirectory string) string {
	return filepath.Join(datadir.ToMemberDir(dataDirectory), "cluster.json")
}

// readMembership returns the zero value if the directory has never been a member's.
func readMembership(dataDirectory string) (stored membership, err error) {
	data, err := os.ReadFile(getMembershipPath(dataDirectory))
	if errors.Is(err, fs.ErrNotExist) {
		return stored, nil
	} else if err == nil {
		err = json.Unmarshal(data, &stored)
	}
	if err != nil {
		return stored, wrapDataDirectoryError(dataDirectory, fmt.Errorf("%s: %w", getMembershipPath(dataDirectory), err))
	}
	return stored, nil
}

// hasPeers reports whether the data may be replicated on other members.
func (m membership) hasPeers() bool { return m.Member != "" && !m.IsOnlyMember }

// check returns an error unless a directory with data can start as cluster, which is nil for a server that runs alone.
func (m membership) check(dataDirectory string, cluster *Cluster) error {
	switch {
	case m.Member == "":
	case cluster == nil:
		return fmt.Errorf("data directory %q belongs to member %q of a cluster; start it with that name and its peers", dataDirectory, m.Member)
	case m.Member != cluster.Member || m.URL != cluster.Peers[cluster.Member]:
		return fmt.Errorf("data directory %q belongs to member %q at %s, and not %q at %s; to move or rename a member, replace it",
			dataDirectory, m.Member, m.URL, cluster.Member, cluster.Peers[cluster.Member])
	}
	return nil
}
