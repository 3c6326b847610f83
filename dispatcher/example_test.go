package dispatcher_test

import (
	"fmt"
	"log"
	"time"

	"github.com/weir/weir/cursor"
	"github.com/weir/weir/dispatcher"
)

// Two consumers share a log of five batches. Each asks for 15 messages.
func Example() {
	const batch, end = 10, 50
	d := dispatcher.New(dispatcher.Config{Type: dispatcher.Shared, Cursor: cursor.New(0)})
	for _, id := range []dispatcher.ConsumerID{1, 2} {
		if err := d.Add(id, dispatcher.ConsumerOptions{}); err != nil {
			log.Fatal(err)
		}
		d.Flow(id, 15)
	}

	for {
		read, ok := d.NextRead(time.Now(), end)
		if !ok {
			break
		}
		var entries []dispatcher.Entry
		for first := read.From / batch * batch; first < end && len(entries) < read.MaxEntries; first += batch {
			entries = append(entries, dispatcher.Entry{First: first, Count: batch})
		}
		for _, delivery := range d.Dispatch(read, entries, time.Now()) {
			fmt.Println("entry", entries[delivery.Index].First, "to consumer", delivery.Consumer)
		}
	}
	fmt.Println("stalled:", d.Stall(end))
	// Output:
	// entry 0 to consumer 1
	// entry 10 to consumer 2
	// entry 20 to consumer 1
	// entry 30 to consumer 2
	// stalled: no permits
}
