package wire

import (
	"time"

	"github.com/weir/weir/metadata"
)

// These are JetStream's JSON for what Weir also stores. The server converts between the two forms, so a stored tag
// and a tag of the protocol can change apart. A conversion stops compiling once a field is added to only one form.

// StreamConfig is the JSON of a stream's settings.
type StreamConfig struct {
	Name            string                   `json:"name"`
	Description     string                   `json:"description,omitempty"`
	Metadata        map[string]string        `json:"metadata,omitempty"`
	Subjects        []string                 `json:"subjects"`
	Retention       metadata.StreamRetention `json:"retention"`
	Discard         metadata.StreamDiscard   `json:"discard"`
	MaxMessages     int64                    `json:"max_msgs"`
	MaxBytes        int64                    `json:"max_bytes"`
	MaxAge          time.Duration            `json:"max_age"`
	MaxMessageSize  int                      `json:"max_msg_size"`
	MaxConsumers    int                      `json:"max_consumers"`
	DuplicateWindow time.Duration            `json:"duplicate_window"`
	Storage         string                   `json:"storage"`
	Replicas        int                      `json:"num_replicas"`
	NoAck           bool                     `json:"no_ack,omitempty"`
	DenyDelete      bool                     `json:"deny_delete"`
	DenyPurge       bool                     `json:"deny_purge"`
}

// ConsumerConfig is the JSON of a consumer's settings.
type ConsumerConfig struct {
	Name          string            `json:"name"`
	Durable       string            `json:"durable_name,omitempty"`
	Description   string            `json:"description,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
	DeliverPolicy string            `json:"deliver_policy"`
	StartSequence uint64            `json:"opt_start_seq,omitempty"`
	StartTime     time.Time         `json:"opt_start_time,omitzero"`
	Filter        string            `json:"filter_subject,omitempty"`
	Filters       []string          `json:"filter_subjects,omitempty"`
	ReplayPolicy  string            `json:"replay_policy"`
	AckPolicy     string            `json:"ack_policy"`
	AckWait       time.Duration     `json:"ack_wait,omitempty"`
	MaxDeliver    int               `json:"max_deliver"`
	MaxAckPending int               `json:"max_ack_pending,omitempty"`
	MaxWaiting    int               `json:"max_waiting"`
	MaxBatch      int               `json:"max_batch,omitempty"`
	MaxExpires    time.Duration     `json:"max_expires,omitempty"`
	MaxBytes      int64             `json:"max_bytes,omitempty"`
	IdleLimit     time.Duration     `json:"inactive_threshold,omitempty"`
	Replicas      int               `json:"num_replicas"`
	InMemory      bool              `json:"mem_storage,omitempty"`
}

// PullRequest is the JSON of a pull.
type PullRequest struct {
	Batch     int           `json:"batch"`
	MaxBytes  int64         `json:"max_bytes"`
	Expires   time.Duration `json:"expires"`
	NoWait    bool          `json:"no_wait"`
	Heartbeat time.Duration `json:"idle_heartbeat"`
}
