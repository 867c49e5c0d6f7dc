package record

// Restoration describes the last restore of a namespace from a backup. It is zero if there was none.
type Restoration struct {
	Format
	// Started identifies the restore. Ended is zero until it has written every key, and no instance joins until then.
	Started Time `json:"started"`
	Ended   Time `json:"ended,omitzero"`
	// BackupTime is when the backup was taken. The source can have run anything that was due from then until Ended.
	BackupTime Time `json:"backup_time"`
	// Rev is the revision of the last restored key.
	Rev int64 `json:"rev,omitzero"`
	// TokenOffset is added to a revision to make a fencing token, which then exceeds those of the source.
	TokenOffset int64 `json:"token_offset,omitzero"`
}

// MayRepeat reports whether the source of the backup may have started run. request is the run's, if it is known.
func (r *Restoration) MayRepeat(run *Run, request *Request) bool {
	switch {
	case r.Ended == 0 || run.Continuous:
		return false
	case run.Request == "":
		return run.Fire <= r.Ended
	case request != nil && request.MayRepeat:
		return true
	}
	return run.RequestRev <= r.Rev && (request == nil || request.NotBefore <= r.Ended)
}
