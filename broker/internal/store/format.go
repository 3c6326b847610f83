package store

// Format is a version of the store's files and messages. It has the number of the cluster version
// that allows it.
type Format uint32

const (
	// Format1 is what the first release reads and writes. Every store starts there.
	Format1 Format = 1
	// Format2 adds to the manifest and to the journal's groups, and adds the status Torn.
	Format2 Format = 2
	// LatestFormat is the newest that this build knows.
	LatestFormat = Format2
)

// Raise makes the store write a newer format, for good. Call it only once the cluster's version
// allows that format, since older builds refuse the directory afterwards. It doesn't wait, but the
// format is on record before any later request is written.
func (s *Store) Raise(format Format) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped() == nil {
		s.wantFormat(min(format, LatestFormat))
	}
}

func (s *Store) wantFormat(format Format) {
	if format > s.stats.Format {
		s.wantedFormat, s.raiseDue = max(s.wantedFormat, format), true
		s.wakeWriter()
	}
}

// raise is run by the writer. Both copies of the manifest have the new format before the journal
// does, so a build that could misread the journal never gets that far.
func (s *Store) raise(format Format) error {
	s.mu.Lock()
	s.m.format = format
	s.mu.Unlock()
	if err := s.saveManifest(); err != nil {
		return err
	}
	if err := s.labelJournal(&s.journal); err != nil {
		if !isTransient(err) {
			s.fail(err)
		}
		return err
	}
	s.journal.format = format
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stats.Format = format
	return nil
}
