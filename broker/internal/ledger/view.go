package ledger

// storeStatus is a store's condition at one moment.
type storeStatus struct {
	*member
	grade grade
	zone  string
	// down says that the node gives no heartbeat, and departing that its copies belong elsewhere.
	down, departing bool
}

// view is the cluster's stores at one moment.
type view struct {
	stores  []storeStatus
	staying int
	zoning
	// preferred counts the stores that a new ledger would use even if it could reach Qa without them.
	preferred zoneCounts
}

func (t *tracker) view() view {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := t.refresh()
	v := view{staying: t.staying(), zoning: t.zoning, preferred: zoneCounts{}}
	for _, s := range t.members {
		st := storeStatus{member: s, grade: s.grade(now, false), zone: s.zone, down: !s.peer.Alive}
		st.departing = s.leaving || (st.down && now.Sub(s.downSince) > t.m.cfg.ReplaceAfter)
		if st.grade < lastResort {
			v.preferred[s.zone]++
		}
		v.stores = append(v.stores, st)
	}
	return v
}

// find returns the status of a store, or nil if it is not in the cluster.
func (v view) find(identity string) *storeStatus {
	for i := range v.stores {
		if v.stores[i].identity == identity {
			return &v.stores[i]
		}
	}
	return nil
}
