package ledger

// queue is a ring buffer that grows. Once empty it keeps only a small buffer, so an idle log is small.
type queue[T any] struct {
	ring       []T
	head, size int
}

const idleQueueCapacity = 16

func (q *queue[T]) len() int   { return q.size }
func (q *queue[T]) at(i int) T { return q.ring[(q.head+i)&(len(q.ring)-1)] }

func (q *queue[T]) push(item T) {
	if q.size == len(q.ring) {
		ring := make([]T, max(2*q.size, 2))
		copy(ring[copy(ring, q.ring[q.head:]):], q.ring[:q.head])
		q.ring, q.head = ring, 0
	}
	q.ring[(q.head+q.size)&(len(q.ring)-1)] = item
	q.size++
}

func (q *queue[T]) pop() T {
	var zero T
	item := q.ring[q.head]
	q.ring[q.head] = zero
	q.head = (q.head + 1) & (len(q.ring) - 1)
	q.size--
	if q.size == 0 && len(q.ring) > idleQueueCapacity {
		*q = queue[T]{}
	}
	return item
}
