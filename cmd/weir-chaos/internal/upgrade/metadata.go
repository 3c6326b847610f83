package upgrade

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strconv"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/history"
)

// snapshotEntries is a little more than the number of new Raft entries after which a node takes a snapshot.
const snapshotEntries = 2100

// setting is something in the metadata that no client would make again if it were lost.
type setting struct {
	path   string
	answer map[string]any // to a GET, just after it was stored
}

// store writes settings through the binary that all nodes now run, and then makes each node snapshot them.
func (s *Scenario) store(ctx context.Context) error {
	name := age(s.isNew[0])
	record := history.Fault{Kind: "store", Detail: "with the " + name + " binary", Operation: true}
	return s.step(ctx, record, func() error {
		if err := s.storeSettings(ctx, name); err != nil {
			return err
		}
		return s.causeSnapshots(ctx, name)
	})
}

func (s *Scenario) storeSettings(ctx context.Context, tenant string) error {
	namespace, topic := "/admin/v2/namespaces/"+tenant+"/kept", "/admin/v2/persistent/"+tenant+"/kept/orders"
	schema := "/admin/v2/schemas/" + tenant + "/kept/orders/schema"
	avro := func(fields string) any {
		return map[string]string{"type": "AVRO", "schema": `{"type":"record","name":"Order","fields":[` + fields + `]}`}
	}
	type object = map[string]any
	for _, request := range []struct {
		method, path string
		body         any
	}{
		{http.MethodPut, "/admin/v2/tenants/" + tenant, object{"adminRoles": []string{"owner"}}},
		{http.MethodPut, namespace, nil},
		{http.MethodPost, namespace + "/permissions/billing", []string{"consume"}},
		{http.MethodPost, namespace + "/retention", cluster.Retention(90, 7).Value},
		{http.MethodPut, topic + "/partitions", 2},
		{http.MethodPost, topic + "/publishRate", cluster.PublishRate(77).Value},
		{http.MethodPost, schema, avro(``)},
		{http.MethodPost, schema, avro(`{"name":"note","type":"string","default":""}`)},
	} {
		if err := s.Admins[0].Do(ctx, request.method, request.path, request.body, nil); err != nil {
			return fmt.Errorf("%s %s: %w", request.method, request.path, err)
		}
	}
	for _, path := range []string{
		"/admin/v2/tenants/" + tenant, namespace + "/permissions", namespace + "/retention",
		topic + "/partitions", topic + "/publishRate", schema + "/0", schema + "/1",
	} {
		stored := setting{path: path}
		err := s.Admins[0].Do(ctx, http.MethodGet, path, nil, &stored.answer)
		if err != nil || len(stored.answer) == 0 {
			return errors.Join(fmt.Errorf("GET %s gives nothing", path), err)
		}
		s.settings = append(s.settings, stored)
	}
	return nil
}

func (s *Scenario) expectSetting(ctx context.Context, node int, stored setting) error {
	var answer map[string]any
	err := s.retry(ctx, func() error { return s.Admins[node].Do(ctx, http.MethodGet, stored.path, nil, &answer) })
	if err != nil {
		return fmt.Errorf("GET %s from %s: %w", stored.path, cluster.Name(node), err)
	}
	if !agree(stored.answer, answer) {
		was, _ := json.Marshal(stored.answer)
		is, _ := json.Marshal(answer)
		return fmt.Errorf("GET %s from %s gives %s in place of %s", stored.path, cluster.Name(node), is, was)
	}
	return nil
}

// agree allows one answer to have fields that the other lacks, since a release may add some.
func agree(a, b map[string]any) bool {
	if len(a) > len(b) {
		a, b = b, a
	}
	for field, value := range a {
		if !reflect.DeepEqual(value, b[field]) {
			return false
		}
	}
	return len(a) > 0
}

// causeSnapshots grows Raft's log until every node has taken a snapshot. Each node gets one request
// at a time, since concurrent requests would share one entry.
func (s *Scenario) causeSnapshots(ctx context.Context, tenant string) error {
	growing, ctx := errgroup.WithContext(ctx)
	for node, admin := range s.Admins {
		before := s.lastSnapshot(node)
		taken := func() error {
			if s.lastSnapshot(node) <= before {
				return fmt.Errorf("%s has taken no snapshot", cluster.Name(node))
			}
			return nil
		}
		growing.Go(func() error {
			for i := range snapshotEntries {
				if i%50 == 0 && taken() == nil {
					break
				}
				if err := s.growLog(ctx, admin, tenant, i); err != nil {
					return err
				}
			}
			return s.retry(ctx, taken)
		})
	}
	return growing.Wait()
}

// growLog adds an entry to Raft's log. In a cluster a read does that, at a fraction of a change's cost.
func (s *Scenario) growLog(ctx context.Context, admin cluster.Admin, tenant string, nth int) error {
	path := "/admin/v2/namespaces/" + tenant + "/kept/messageTTL"
	if len(s.Admins) > 1 {
		return admin.Do(ctx, http.MethodGet, path, nil, nil)
	}
	return admin.Do(ctx, http.MethodPost, path, 3600+nth, nil)
}

var snapshotHead = regexp.MustCompile(`^(\d+),"outcomes":`)

// lastSnapshot returns the index of a node's newest snapshot, or 0. No route tells it, so this
// looks for the snapshot's first line in Raft's file.
func (s *Scenario) lastSnapshot(node int) (index uint64) {
	// If the file can't be read, the caller's wait for a snapshot fails.
	file, _ := os.ReadFile(filepath.Join(s.Cluster.Server(node).DataDir, cluster.RaftFile))
	for rest := range bytes.SplitSeq(file, []byte(`{"applied":`)) {
		if match := snapshotHead.FindSubmatch(rest); match != nil {
			found, _ := strconv.ParseUint(string(match[1]), 10, 64)
			index = max(index, found)
		}
	}
	return index
}
