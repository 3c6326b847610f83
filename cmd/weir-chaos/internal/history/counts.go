package history

import "fmt"

// counts checks the delivery counts of the consumers that have a max_deliver. A crash may make the broker forget a
// first delivery, so the count 1 may repeat, but no higher one.
func (c *checker) counts(r *Result) {
	type counted struct {
		Group
		Copy
		count int
	}
	seen := map[counted]bool{}
	for _, d := range c.Deliveries {
		most := c.subscriptions[d.Group].MaxDeliver
		if most == 0 {
			continue
		}
		key := counted{d.Group, Copy{d.Message, d.ID}, d.Count}
		r.expect(d.Count <= most && (d.Count == 1 || !seen[key]), func() string {
			if d.Count > most {
				return fmt.Sprintf("%s got %s as delivery %d of at most %d", d.Group, d.Message, d.Count, most)
			}
			return fmt.Sprintf("%s got %s as delivery %d again at %s", d.Group, d.Message, d.Count, d.At)
		})
		seen[key] = true
	}
}

// consumerSequences checks that no two deliveries have one consumer sequence. It looks only at the consumers that have
// a max_deliver, because those never run at cluster version 1, which doesn't store consumer sequences.
func (c *checker) consumerSequences(r *Result) {
	type numbered struct {
		Group
		sequence uint64
	}
	first := map[numbered]Message{}
	for _, d := range c.Deliveries {
		if c.subscriptions[d.Group].MaxDeliver == 0 || d.ConsumerSequence == 0 {
			continue
		}
		key := numbered{d.Group, d.ConsumerSequence}
		earlier, used := first[key]
		r.expect(!used, func() string {
			return fmt.Sprintf("%s got both %s and %s as number %d", d.Group, earlier, d.Message, key.sequence)
		})
		first[key] = d.Message
	}
}
