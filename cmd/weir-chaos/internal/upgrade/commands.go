package upgrade

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"regexp"
	"strings"

	"github.com/weir/weir/cmd/internal/localcluster"
	"github.com/weir/weir/cmd/weir-chaos/internal/cluster"
)

// This file has the checks that run the binaries as an operator does.

// weir runs a command with --json, and decodes its output into out.
func (s *Scenario) weir(ctx context.Context, binary string, out any, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, binary, append(args, "--json")...)
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr = localcluster.Environ(), &stderr
	output, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("weir %s: %w: %s%s", strings.Join(args, " "), err, output, bytes.TrimSpace(stderr.Bytes()))
	}
	return json.Unmarshal(output, out)
}

// inspectWithOld fails unless the old binary finds a stopped node's directories intact, and not empty.
func (s *Scenario) inspectWithOld(ctx context.Context, node int) error {
	dir := s.Cluster.Server(node).DataDir
	var found struct {
		Entries int64
		Damage  []struct{ Cause string }
	}
	if err := s.weir(ctx, s.Old, &found, "inspect", "--data-dir", dir); err != nil {
		return fmt.Errorf("with the old binary: %w", err)
	} else if len(found.Damage) > 0 || found.Entries == 0 {
		return fmt.Errorf("the old binary finds %d entries, and this damage: %v", found.Entries, found.Damage)
	}
	return nil
}

type raise struct{ From, To int }

func (s *Scenario) requestUpgrade(ctx context.Context, node int) (r raise, err error) {
	err = s.weir(ctx, s.New, &r, "cluster", "upgrade", "--force", "--url", s.Cluster.Server(node).HTTPURL())
	return r, err
}

// expectUpgradeRefused asks one node for the upgrade, which must be refused because of another.
// A failure that doesn't name that node, as during an election, shows nothing, so it asks again.
func (s *Scenario) expectUpgradeRefused(ctx context.Context, asked, obstacle int) error {
	accepted := false
	err := s.retry(ctx, func() error {
		_, err := s.requestUpgrade(ctx, asked)
		accepted = err == nil
		if accepted || strings.Contains(err.Error(), "node "+cluster.Name(obstacle)) {
			return nil
		}
		return fmt.Errorf("the refusal of the upgrade doesn't name %s: %w", cluster.Name(obstacle), err)
	})
	if accepted {
		return fmt.Errorf("%s accepted the upgrade while %s was old or stopped",
			cluster.Name(asked), cluster.Name(obstacle))
	}
	return err
}

// expectVersion asks only a new node, since the first release doesn't report a version.
func (s *Scenario) expectVersion(ctx context.Context, node int) error {
	if !s.isNew[node] {
		return nil
	}
	var status struct{ Version int }
	if err := s.weir(ctx, s.New, &status, "cluster", "status", "--url", s.Cluster.Server(node).HTTPURL()); err != nil {
		return err
	} else if status.Version != s.version {
		return fmt.Errorf("%s says that the cluster is at version %d, in place of %d",
			cluster.Name(node), status.Version, s.version)
	}
	return nil
}

// refusal matches the last log line of a node that refuses to start because of its data's version.
var refusal = regexp.MustCompile(`(?m)^weir: .*(version|format).*\n\z`)

// expectOldRefuses starts the old binary on a stopped node. It must end by itself, and say why.
func (s *Scenario) expectOldRefuses(ctx context.Context, node int) error {
	server := s.Cluster.Server(node)
	err := s.start(ctx, node, s.Old)
	if server.Running() {
		server.Kill()
		return errors.Join(errors.New("the old binary runs on an upgraded node"), err)
	} else if err == nil || !refusal.MatchString(err.Error()) {
		return errors.Join(errors.New("the old binary ended without saying that the data is too new"), err)
	}
	return nil
}
