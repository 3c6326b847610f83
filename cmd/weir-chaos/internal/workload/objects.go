package workload

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

// nats.go sends an object's chunks and its info without waiting in between, and without message ids. So a put that
// fails may leave an info whose chunks are missing, and that info may arrive after later writes of the same name.
// A writer therefore gives up a name whose put has failed, and tries again under a new one. A delete can be repeated,
// because a deleted name is never put again.

const (
	// maxObjectRate bounds the writes of a second. Two gets follow each, and each get makes a consumer.
	maxObjectRate = 6
	// An object has five chunks, the last of which is short.
	objectSize, objectChunkSize = 18 << 10, 4 << 10
)

// objectStore is what the writers of an object store share.
type objectStore struct {
	name string
	// clients has one for each node.
	clients []objectClient

	mu sync.Mutex
	// readable has the names, deleted ones included, of which no put has failed or is under way.
	readable map[string]bool
}

type objectClient struct {
	jetstream.ObjectStore
	conn *nats.Conn
}

func (d drawing) objects() []topic {
	if d.Version1 {
		return nil
	}
	return []topic{{name: "objects", objects: &objectStore{name: d.Prefix + "objects", readable: map[string]bool{}}}}
}

func (o *objectStore) stream() string { return "OBJ_" + o.name }

func (o *objectStore) anyClient() objectClient { return o.clients[rand.IntN(len(o.clients))] }

func (o *objectStore) setReadable(name string, readable bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if readable {
		o.readable[name] = true
	} else {
		delete(o.readable, name)
	}
}

// startObjects starts as many writers as there are nodes. Each request goes through a random node.
func (l *Load) startObjects(t topic) error {
	store := t.objects
	err := l.manageStreams(func(ctx context.Context, client jetstream.JetStream) error {
		_, err := client.CreateObjectStore(ctx, jetstream.ObjectStoreConfig{Bucket: store.name})
		return err
	})
	if err != nil {
		return err
	}
	clients, err := l.connectToEachNode()
	if err != nil {
		return err
	}
	for _, client := range clients {
		opened, err := client.ObjectStore(l.ctx, store.name)
		if err != nil {
			return err
		}
		store.clients = append(store.clients, objectClient{opened, client.Conn()})
	}
	for i := range clients {
		w := &objectWriter{session: l.session, store: store, prefix: fmt.Sprint("writer", i, "-")}
		l.pace(min(t.rate, maxObjectRate)/float64(len(clients)), func(int) { w.step() })
	}
	return nil
}

// objectWriter makes one operation at a time, on names of its own.
type objectWriter struct {
	*session
	store  *objectStore
	prefix string
	// version counts the tries to put, so that no two have the same content.
	version       int
	live, deleted []string
}

// step puts a new object, or replaces or deletes one. Then it reads that object and a random one.
func (w *objectWriter) step() {
	var name string
	var err error
	switch choice := rand.IntN(4); {
	case choice == 0 && len(w.live) > 0:
		name = w.takeLive()
		err = w.delete(name)
	case choice == 1 && len(w.live) > 0:
		name, err = w.put(w.takeLive())
	default:
		name, err = w.put("")
	}
	if err != nil {
		return // The session has ended.
	}
	names := slices.Concat(w.live, w.deleted)
	for _, name := range []string{name, names[rand.IntN(len(names))]} {
		_ = w.getObject(w.ctx, w.store, name) // Its failures are in the history.
	}
}

func (w *objectWriter) takeLive() string {
	i := rand.IntN(len(w.live))
	name := w.live[i]
	w.live = slices.Delete(w.live, i, i+1)
	return name
}

// put replaces an object, or makes a new one if name is empty. It returns the name under which it succeeded.
func (w *objectWriter) put(name string) (string, error) {
	err := w.repeatOnObject(w.ctx, history.Put, func(ctx context.Context) (string, int, error) {
		if w.version++; name == "" {
			name = fmt.Sprint(w.prefix, w.version)
		}
		tried := name
		w.store.setReadable(tried, false)
		err := w.store.anyClient().put(ctx, tried, w.version)
		if err != nil {
			name = ""
		}
		return tried, w.version, err
	})
	if err == nil {
		w.live = append(w.live, name)
		w.store.setReadable(name, true)
	}
	return name, err
}

func (w *objectWriter) delete(name string) error {
	w.deleted = append(w.deleted, name)
	return w.repeatOnObject(w.ctx, history.Delete, func(ctx context.Context) (string, int, error) {
		return name, 0, w.store.anyClient().Delete(ctx, name)
	})
}

func (s *session) getObject(ctx context.Context, store *objectStore, name string) error {
	return s.repeatOnObject(ctx, history.Get, func(ctx context.Context) (string, int, error) {
		version, err := store.anyClient().get(ctx, name)
		return name, version, err
	})
}

// repeatOnObject tries an operation until it succeeds or ctx ends, and records each try.
func (s *session) repeatOnObject(
	ctx context.Context, verb history.Verb, try func(context.Context) (name string, version int, err error),
) error {
	from := s.Recorder.Now()
	return retry(ctx, func() error {
		trying, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		name, version, err := try(trying)
		o := history.ObjectOperation{Name: name, Verb: verb, Version: version, From: from}
		if err != nil {
			o.Error = err.Error()
		}
		s.Recorder.ObjectOperation(o)
		return err
	})
}

// readObjects reads every object once more, and every deleted name.
func (l *Load) readObjects(ctx context.Context, store *objectStore) error {
	store.mu.Lock()
	defer store.mu.Unlock()
	for name := range store.readable {
		if err := l.getObject(ctx, store, name); err != nil {
			return fmt.Errorf("read the object %s: %w", name, err)
		}
	}
	return nil
}

func objectContent(name string, version int) []byte {
	return payload(history.Message{Producer: fmt.Sprint(name, sizeMark, objectSize), Number: version})
}

// put stores the version as the object's description, from which get knows what bytes to expect.
func (c objectClient) put(ctx context.Context, name string, version int) error {
	reconnects := c.conn.Stats().Reconnects
	_, err := c.Put(ctx, jetstream.ObjectMeta{
		Name: name, Description: strconv.Itoa(version), Opts: &jetstream.ObjectMetaOptions{ChunkSize: objectChunkSize},
	}, bytes.NewReader(objectContent(name, version)))
	// On a disconnection nats.go drops its pending publishes just before it reports them, and Put can end in between.
	if err == nil && (!c.conn.IsConnected() || c.conn.Stats().Reconnects != reconnects) {
		return nats.ErrDisconnected
	}
	return err
}

// get returns the version that it has read in full, history.Garbled, or 0 if there is no such object.
func (c objectClient) get(ctx context.Context, name string) (version int, err error) {
	result, err := c.Get(ctx, name)
	if errors.Is(err, jetstream.ErrObjectNotFound) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	defer result.Close()
	data, readErr := io.ReadAll(result)
	info, _ := result.Info()                    // Its error is that of the read.
	version, _ = strconv.Atoi(info.Description) // A garbled one gives content that doesn't match.
	want := objectContent(name, version)
	// A read that is only cut short is tried again, since an owner that was replaced may lack the last chunks.
	if !bytes.HasPrefix(want, data) || readErr == nil && len(data) < len(want) {
		return history.Garbled, nil
	}
	return version, readErr
}
