package ledger

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/shardjob/shardjob/internal/etcdkv"
	"github.com/shardjob/shardjob/internal/model/record"
	"github.com/shardjob/shardjob/registry"
)

// VariantSeparator separates a follower's name from a variant's suffix. No valid name contains it.
const VariantSeparator = "@"

// BaseName returns the follower's name without a variant's suffix.
func (f *Feed) BaseName() string {
	name, _, _ := strings.Cut(f.name, VariantSeparator)
	return name
}

// WithName returns the same feed for another follower name, such as a variant's.
func (f *Feed) WithName(name string) *Feed {
	renamed := *f
	renamed.name = name
	return &renamed
}

// variantsKey holds the list of variants. Below it, each process has a key on its lease, whose value
// is the name of its variant.
func (f *Feed) variantsKey() string { return f.prefix + "following/" + f.BaseName() + "/variants" }

// Variant is a stored variant and its state.
type Variant struct {
	record.FollowerVariant
	// Live is set if a process uses it.
	Live bool
	// Position is nil if none is stored, and zero if it is unreadable.
	Position *record.Follower
}

// VariantSet is a follower's variants at one revision.
type VariantSet struct {
	Variants []*Variant
	feed     *Feed
	rev      int64
}

// Find returns the variant with the given name, or nil.
func (s *VariantSet) Find(name string) *Variant {
	if i := slices.IndexFunc(s.Variants, func(v *Variant) bool { return v.Name == name }); i >= 0 {
		return s.Variants[i]
	}
	return nil
}

// ReadVariants returns the follower's variants. State under the base name that no definition claims
// is a variant with a nil Definition.
func (f *Feed) ReadVariants(ctx context.Context) (*VariantSet, error) {
	base := f.WithName(f.BaseName())
	found, rev, err := f.reg.KV.Read(ctx, etcdkv.Key(f.variantsKey()), etcdkv.Prefix(f.variantsKey()+"/"), etcdkv.Prefix(base.semaphoreKey()),
		etcdkv.Key(base.positionKey()), etcdkv.Prefix(base.positionKey()+VariantSeparator))
	if err != nil {
		return nil, err
	}
	list, members, baseLine, positions := found[0], found[1], found[2], slices.Concat(found[3], found[4])
	set := &VariantSet{feed: base, rev: rev}
	for _, kv := range list {
		stored, err := etcdkv.Decode[record.FollowerVariants](kv)
		if err != nil {
			return nil, err
		}
		for _, variant := range stored.Variants {
			set.Variants = append(set.Variants, &Variant{FollowerVariant: variant})
		}
	}
	findOrAdd := func(name string) *Variant {
		if set.Find(name) == nil {
			set.Variants = append(set.Variants, &Variant{FollowerVariant: record.FollowerVariant{Name: name}})
		}
		return set.Find(name)
	}
	for _, kv := range members {
		findOrAdd(string(kv.Value)).Live = true
	}
	if len(baseLine) > 0 { // a process without a definition has no member key
		findOrAdd(base.name).Live = true
	}
	for _, kv := range positions {
		position, err := etcdkv.Decode[record.Follower](kv)
		if err != nil {
			position = &record.Follower{}
		}
		findOrAdd(strings.TrimPrefix(string(kv.Key), f.prefix+"followers/")).Position = position
	}
	return set, nil
}

// Join stores the set, and registers the session as a process of variant. It reports false, and
// changes nothing, if another process has changed the set since it was read.
func (s *VariantSet) Join(ctx context.Context, session *registry.Session, variant *Variant) (bool, error) {
	u := &etcdkv.Write{}
	u.Put(fmt.Sprintf("%s/%x", s.feed.variantsKey(), session.Lease), variant.Name, session.WithLease())
	return s.commit(ctx, u, nil)
}

// Remove deletes a variant that is not live, with its position and notes. Its result is as for Join.
func (s *VariantSet) Remove(ctx context.Context, variant *Variant) (bool, error) {
	return s.remove(ctx, variant, nil)
}

// remove is Remove. entry is set for an operator's command.
func (s *VariantSet) remove(ctx context.Context, variant *Variant, entry *record.AuditEntry) (bool, error) {
	feed, u := s.feed.WithName(variant.Name), &etcdkv.Write{}
	u.Guard(etcdkv.UnchangedSince(feed.semaphoreKey(), etcdkv.PrefixEnd(feed.semaphoreKey()), 0))
	u.Delete(feed.positionKey())
	u.Delete(feed.notesKey(), clientv3.WithPrefix())
	s.Variants = slices.DeleteFunc(s.Variants, func(v *Variant) bool { return v == variant })
	return s.commit(ctx, u, entry)
}

func (s *VariantSet) commit(ctx context.Context, u *etcdkv.Write, entry *record.AuditEntry) (bool, error) {
	var list record.FollowerVariants
	for _, variant := range s.Variants {
		if variant.Definition != nil {
			list.Variants = append(list.Variants, variant.FollowerVariant)
		}
	}
	key := s.feed.variantsKey()
	u.Guard(etcdkv.UnchangedSince(key, etcdkv.PrefixEnd(key), s.rev))
	if len(list.Variants) > 0 {
		u.Put(key, record.Encode(&list))
	} else {
		u.Delete(key)
	}
	var applied int
	var rev int64
	var err error
	if entry == nil {
		applied, rev, err = s.feed.reg.KV.Apply(ctx, nil, u)
	} else {
		applied, rev, err = s.feed.reg.Commit(ctx, registry.Command{Write: u, Entry: *entry})
	}
	if applied > 0 {
		s.rev = rev
	}
	return applied > 0, err
}

// CopyFrom initializes a follower that has no position with the position of source, modified by adjust, and the
// notes whose subjects pass filter. It does nothing if source has no position.
func (f *Feed) CopyFrom(ctx context.Context, source *Feed, adjust func(*record.Follower), filter func(subject string) bool) error {
	found, _, err := f.reg.KV.Read(ctx, etcdkv.Key(source.positionKey()), etcdkv.Prefix(source.notesKey()))
	if err != nil || len(found[0]) == 0 {
		return err
	}
	position, err := etcdkv.Decode[record.Follower](found[0][0])
	if err != nil {
		return err
	}
	adjust(position)
	var writes []*etcdkv.Write
	addPut := func(key, value string) {
		u := &etcdkv.Write{}
		u.Put(key, value)
		writes = append(writes, u)
	}
	for _, kv := range found[1] {
		if subject := string(kv.Key[len(source.notesKey()):]); filter(subject) {
			addPut(f.notesKey()+subject, string(kv.Value))
		}
	}
	addPut(f.positionKey(), record.Encode(position)) // last, because it marks the copy as complete
	if _, _, err = f.reg.KV.Apply(ctx, []clientv3.Cmp{etcdkv.CreatedAt(f.positionKey(), 0)}, writes...); errors.Is(err, etcdkv.ErrFenced) {
		return nil // another process has completed the copy
	}
	return err
}

// ErrFollowing means that a follower cannot be forgotten, because a process follows under its name.
var ErrFollowing = errors.New("a process is following under that name; stop it first")

// Forget deletes the position and notes of each variant that is not live or, for a name with a
// suffix, of that variant. It returns ErrFollowing if all of them are live.
func (f *Feed) Forget(ctx context.Context) error {
	for removedAny := false; ; {
		set, err := f.ReadVariants(ctx)
		if err != nil {
			return err
		}
		selected := slices.DeleteFunc(slices.Clone(set.Variants), func(v *Variant) bool { return f.name != f.BaseName() && v.Name != f.name })
		i := slices.IndexFunc(selected, func(v *Variant) bool { return !v.Live })
		switch {
		case i < 0 && len(selected) > 0 && !removedAny:
			return ErrFollowing
		case i < 0:
			return nil
		}
		removed, err := set.remove(ctx, selected[i], &record.AuditEntry{Action: "unfollow", Job: f.job, Target: selected[i].Name})
		if removedAny = removedAny || removed; err != nil {
			return err
		}
	}
}
