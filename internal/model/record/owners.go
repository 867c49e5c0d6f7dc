package record

// OwnersPartitionSize is how many consecutive items one Owners record can cover. It bounds the work that
// the move of one item causes in each router.
const OwnersPartitionSize = 512

// Owners lists the items of one partition of a job that are routed to one instance. It is on that instance's lease,
// and is written after the fact, so two records can briefly list an item; the higher token is the newer.
type Owners struct {
	Format
	Instance  string       `json:"instance"`
	Address   string       `json:"address,omitzero"`
	Epoch     int64        `json:"epoch"`
	Count     int          `json:"count"`
	Partition int          `json:"partition,omitzero"`
	Groups    []OwnerGroup `json:"groups"`
}

// OwnerGroup is items that were acquired with the same token.
type OwnerGroup struct {
	Items Items `json:"items"`
	Token int64 `json:"token"`
}
