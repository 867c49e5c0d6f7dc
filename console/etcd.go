package console

import (
	"fmt"
	"strings"

	"github.com/shardjob/shardjob/admin"
	"github.com/shardjob/shardjob/internal/etcdkv"
)

// storageSection is etcd's size, or why that is unknown.
type storageSection struct {
	Space      *etcdkv.StorageStatus `json:"space,omitzero"`
	SpaceError string                `json:"space_error,omitzero"`
}

// UsedPercent returns etcd's size in percent of its quota.
func (s storageSection) UsedPercent() int64 { return 100 * s.Space.Size / s.Space.Quota }

func (p *page) buildStorageSection() (s storageSection) {
	if reading := p.view.storage.Load(); reading != nil && reading.err != nil {
		s.SpaceError = reading.err.Error()
	} else if reading != nil {
		s.Space = &reading.StorageStatus
	}
	return s
}

type etcdPage struct {
	memberReading
	storageSection
	Warnings []string  `json:"warnings,omitempty"`
	Commands []command `json:"commands"`
}

func (*etcdPage) title() string { return "etcd" }

// buildEtcdPage needs no snapshot, so it also works in a console that has started during an outage.
func buildEtcdPage(p *page) (pageModel, error) {
	m := &etcdPage{memberReading: *p.view.members.reading.Load(), storageSection: p.buildStorageSection(), Warnings: p.getEtcdWarnings()}
	m.Commands = []command{{Description: "List etcd's members", Etcdctl: p.formatEtcdctl("member", "list", "--write-out", "table")}}
	if len(m.EndpointErrors) == 0 { // the command fails otherwise
		m.Commands = append(m.Commands, command{Description: "Show etcd's size and alarms", Etcdctl: p.formatEtcdctl("endpoint", "status", "--write-out", "table")})
	}
	return m, nil
}

// State returns the member's health as a badge's state.
func (m etcdMember) State() admin.State { return admin.State(m.Health) }

func (p *page) getEtcdWarnings() (list []string) {
	members := p.view.members.reading.Load()
	if voterCount, reachableCount := members.countVoters(); p.Etcd.Connected && voterCount > 1 && reachableCount < voterCount {
		list = append(list, fmt.Sprintf("etcd needs %d of its %d members. %s", voterCount/2+1, voterCount, members.describeUnreachable()))
	}
	switch space := p.view.storage.Load(); {
	case space == nil || space.err != nil:
	case len(space.Alarms) > 0:
		list = append(list, fmt.Sprintf("etcd has raised the alarm %s, and refuses writes until that is disarmed.", strings.Join(space.Alarms, ", ")))
	case space.Size > space.Quota/5*4 && space.QuotaAssumed:
		list = append(list, fmt.Sprintf("etcd is at %d%% of its default quota, and reports no other; if it has one, set --etcd-quota or EtcdQuotaBytes.", 100*space.Size/space.Quota))
	case space.Size > space.Quota/5*4:
		list = append(list, fmt.Sprintf("etcd is at %d%% of its quota; compact and defragment it.", 100*space.Size/space.Quota))
	}
	return list
}
