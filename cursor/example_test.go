package cursor_test

import (
	"fmt"
	"log"

	"github.com/weir/weir/cursor"
)

func Example() {
	c := cursor.New(0)
	stored := [][]byte{c.Snapshot()}

	c.Ack(0, 3)
	c.Ack(5, 8) // leaves 3 and 4 as a hole
	stored = append(stored, c.TakeDelta())

	loaded := cursor.New(0)
	for _, record := range stored {
		if err := loaded.Apply(record); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println("floor", loaded.Floor(), "backlog", loaded.Unacked(0, 10))
	// Output: floor 3 backlog 4
}
