package registry

// OwnersKey returns the prefix of a job's record.Owners.
func (r *Registry) OwnersKey(job string) string { return r.Prefixes.Namespace + "owners/" + job + "/" }

// OwnersFenceKey returns the key whose revision guards the session's writes of record.Owners.
func (s *Session) OwnersFenceKey() string { return s.reg.Prefixes.Namespace + "owners/" + s.ID }
