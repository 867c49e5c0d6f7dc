package retention

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
	"github.com/shardjob/shardjob/registry/itemstore"
)

// keyOverhead estimates etcd's storage overhead for each key, in bytes.
const keyOverhead = 64

// decodeEndTime returns the end time of an outcome or a record.Expiring, or zero if the record must be retained.
func decodeEndTime(kv *mvccpb.KeyValue, isOutcome bool) record.Time {
	if isOutcome {
		if outcome, err := etcdkv.Decode[record.Outcome](kv); err == nil {
			return outcome.Ended
		}
	} else if expiring, err := etcdkv.Decode[record.Expiring](kv); err == nil {
		return expiring.Since
	}
	return 0
}

// keyInventory describes a namespace's keys under execution/ at one revision.
type keyInventory struct {
	Rev       int64
	Keys      int
	Jobs      []*jobInventory
	Followers []followerPosition // of all jobs
}

// jobInventory is one job's part of a keyInventory.
type jobInventory struct {
	Name      string
	Ledger    keyCollection
	Records   []*keyCollection // the outcomes, and the direct children of each extension's directory
	Followers []followerPosition
	// HasSuccesses is set if the job has a record.Successes.
	HasSuccesses bool

	items, checkpoints []int64 // epochs
	itemsRev           int64   // of the newest item record
	progress           []progressKey
	expirations        []keyMetadata
	hasState           bool // any key outside followers/ and following/
}

// Collections returns the job's ledger and its other collections.
func (j *jobInventory) Collections() []*keyCollection {
	return append([]*keyCollection{&j.Ledger}, j.Records...)
}

// keyCollection is the keys under one prefix that grows until it is trimmed.
type keyCollection struct {
	Keys      []keyMetadata // sorted by name
	prefix    string
	isOutcome bool
}

// keyMetadata describes one key of a keyCollection.
type keyMetadata struct {
	Name    string
	Rev     int64
	At      record.Time // its end time; zero if it is open or unreadable
	Bytes   int64
	Results int32 // of a page
	Delete  bool  // deleteEvicted deletes the key if this is set
}

// followerPosition is the stored position of a ledger follower.
type followerPosition struct {
	record.Follower
	Name       string
	Unreadable error
}

type progressKey struct {
	key               string
	epoch, lease, rev int64
}

// inventoryScanner builds successive inventories. It reads values only of followers and of new keys in
// jobInventory.Records. It is not safe for concurrent use.
type inventoryScanner struct {
	reg    *registry.Registry
	cached map[string][]keyMetadata // by collection prefix
	// referenced has each progress record that an item referenced, with the job's itemsRev at that time.
	referenced map[string]int64
	// deadlines has the deadline of each record.Expiration of the last inventory.
	deadlines map[keyRevision]record.Time
}

// ScanKeys returns the current inventory.
func (s *inventoryScanner) ScanKeys(ctx context.Context) (inventory *keyInventory, err error) {
	inventory = &keyInventory{}
	prefix := s.reg.Prefixes.Execution
	var job *jobInventory
	inventory.Rev, err = s.reg.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
		key := string(kv.Key)
		name, rest, ok := strings.Cut(key[len(prefix):], "/")
		if !ok {
			return
		}
		if job == nil || job.Name != name {
			job = &jobInventory{Name: name, Ledger: keyCollection{prefix: s.reg.LedgerKey(name)}}
			inventory.Jobs = append(inventory.Jobs, job)
		}
		inventory.Keys++
		job.add(key, rest, kv.ModRevision)
	}, clientv3.WithKeysOnly())
	if err == nil {
		err = s.readEndTimes(ctx, inventory)
	}
	if err == nil {
		err = s.readFollowers(ctx, inventory)
	}
	return inventory, err
}

// add records key, whose suffix after the job's name is rest.
func (j *jobInventory) add(key, rest string, rev int64) {
	cut := strings.IndexByte(rest, '/') + 1
	dir, name := rest[:cut], rest[cut:]
	j.hasState = j.hasState || dir != "followers/" && dir != "following/"
	j.HasSuccesses = j.HasSuccesses || rest == "successes"
	switch dir {
	case "runs/":
		page := keyMetadata{Name: name, Rev: rev, Bytes: int64(len(key) + keyOverhead)}
		if metadata, ok := record.ParsePageName(name); ok {
			page.At, page.Results, page.Bytes = metadata.Written, int32(metadata.Results), page.Bytes+metadata.Bytes
		}
		j.Ledger.Keys = append(j.Ledger.Keys, page)
	case "followers/":
		j.Followers = append(j.Followers, followerPosition{Name: name})
	case "checkpoints/":
		j.checkpoints, _ = addEpoch(j.checkpoints, name)
	case "expirations/":
		j.expirations = append(j.expirations, keyMetadata{Name: name, Rev: rev})
	case "items/":
		j.addItem(key, name, rev)
	default:
		// This process may lack an extension, so only the value of its key says whether it expires.
		isOutcome := dir == "outcomes/"
		if !isOutcome && (!registry.IsExtensionDirectory(dir) || strings.Contains(name, "/")) {
			return
		}
		if prefix := key[:len(key)-len(name)]; len(j.Records) == 0 || j.Records[len(j.Records)-1].prefix != prefix {
			j.Records = append(j.Records, &keyCollection{prefix: prefix, isOutcome: isOutcome})
		}
		collection := j.Records[len(j.Records)-1]
		collection.Keys = append(collection.Keys, keyMetadata{Name: name, Rev: rev})
	}
}

func (j *jobInventory) addItem(key, name string, rev int64) {
	var rest string
	j.items, rest = addEpoch(j.items, name)
	if !strings.HasPrefix(rest, itemstore.ProgressDir) {
		j.itemsRev = max(j.itemsRev, rev)
	} else if lease, ok := itemstore.ParseLease(key); ok {
		j.progress = append(j.progress, progressKey{key, j.items[len(j.items)-1], lease, rev})
	}
}

// addEpoch adds the epoch that a name starts with, and returns the rest of the name.
func addEpoch(epochs []int64, name string) ([]int64, string) {
	text, rest, _ := strings.Cut(name, "/")
	epoch, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return epochs, ""
	}
	if len(epochs) == 0 || epochs[len(epochs)-1] != epoch {
		epochs = append(epochs, epoch)
	}
	return epochs, rest
}

// readEndTimes sets the size and the end time of each key in jobInventory.Records.
func (s *inventoryScanner) readEndTimes(ctx context.Context, inventory *keyInventory) error {
	known := map[string][]keyMetadata{}
	var fetches []etcdkv.Fetch
	for _, job := range inventory.Jobs {
		for _, collection := range job.Records {
			old := s.cached[collection.prefix]
			known[collection.prefix] = collection.Keys
			for i := range collection.Keys {
				metadata := &collection.Keys[i]
				n, found := slices.BinarySearchFunc(old, metadata.Name, func(k keyMetadata, name string) int { return strings.Compare(k.Name, name) })
				if found && old[n].Rev == metadata.Rev && old[n].Bytes > 0 {
					metadata.At, metadata.Bytes = old[n].At, old[n].Bytes
					continue
				}
				fetches = append(fetches, etcdkv.Fetch{Key: collection.prefix + metadata.Name, Found: func(kv *mvccpb.KeyValue) {
					metadata.At, metadata.Bytes = decodeEndTime(kv, collection.isOutcome), int64(len(kv.Key)+len(kv.Value)+keyOverhead)
				}})
			}
		}
	}
	s.cached = known
	return s.reg.KV.Fetch(ctx, fetches)
}

func (s *inventoryScanner) readFollowers(ctx context.Context, inventory *keyInventory) error {
	var fetches []etcdkv.Fetch
	for _, job := range inventory.Jobs {
		for i := range job.Followers {
			reader := &job.Followers[i]
			fetches = append(fetches, etcdkv.Fetch{Key: s.reg.ExecutionKey(job.Name) + "followers/" + reader.Name, Found: reader.set})
		}
	}
	if err := s.reg.KV.Fetch(ctx, fetches); err != nil {
		return err
	}
	prefix := s.reg.Prefixes.Followers
	_, err := s.reg.KV.Scan(ctx, etcdkv.Prefix(prefix), 0, func(kv *mvccpb.KeyValue) {
		reader := followerPosition{Name: string(kv.Key[len(prefix):])}
		reader.set(kv)
		inventory.Followers = append(inventory.Followers, reader)
	})
	return err
}

func (r *followerPosition) set(kv *mvccpb.KeyValue) {
	follower, err := etcdkv.Decode[record.Follower](kv)
	if r.Unreadable = err; err == nil {
		r.Follower = *follower
	}
}

// pageRead requests one page of a keyInventory.
type pageRead struct {
	Job   *jobInventory
	Page  *keyMetadata
	Found func(*record.Page) // is not called for a deleted or unreadable page
}

// readPages reads pages of any jobs, in the order given.
func readPages(ctx context.Context, reg *registry.Registry, reads []pageRead) error {
	fetches := make([]etcdkv.Fetch, len(reads))
	for i, read := range reads {
		fetches[i] = etcdkv.Fetch{Key: read.Job.Ledger.prefix + read.Page.Name, Found: func(kv *mvccpb.KeyValue) {
			if page, err := etcdkv.Decode[record.Page](kv); err == nil {
				read.Found(page)
			}
		}}
	}
	return reg.KV.Fetch(ctx, fetches)
}
