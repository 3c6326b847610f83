package peer

import (
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"
)

// A handshake has three steps, and its shape is the same in every version:
//
//  1. Each end sends "WEIR" and one byte: 1 if it has a secret, else 0. A listener
//     that takes both kinds waits for the dialler's byte, and repeats it.
//  2. With a secret, TLS starts and covers all that follows.
//  3. The dialler sends a hello and gets a reply, each as a two-byte length
//     and JSON in which unknown fields are ignored.
const (
	magic            = "WEIR"
	maxHelloBytes    = 4 << 10
	handshakeTimeout = 3 * time.Second
)

var (
	// supportedVersions are numbered as the cluster versions whose messages they carry.
	supportedVersions = versionRange{Min: 1, Max: 2}

	errSaidNothing = errors.New("the connection closed before the handshake")
)

type versionRange struct {
	Min int `json:"min"`
	Max int `json:"max"`
}

type hello struct {
	Versions versionRange `json:"versions"`
	Cluster  string       `json:"cluster"` // empty on a blank node
	From     string       `json:"from"`
	To       string       `json:"to"`
	Channel  Channel      `json:"channel"`
	// Shared says that the connection carries many raw streams. It is set only from version 2.
	Shared bool `json:"shared,omitempty"`
}

type helloReply struct {
	Version int    `json:"version"` // the highest that both speak
	Cluster string `json:"cluster"`
	Refusal string `json:"refusal,omitempty"`
}

// handshakeAsDialler is the dialler's half of the handshake.
func (t *Transport) handshakeAsDialler(c *conn, node string, channel Channel, shared bool) error {
	if err := t.secure(c, true); err != nil {
		return err
	}
	t.mu.Lock()
	cluster, versions := t.cluster, t.versions
	t.mu.Unlock()
	if err := writeJSON(c, hello{versions, cluster, t.config.Node, node, channel, shared}); err != nil {
		return err
	}
	var answer helloReply
	if err := readJSON(c, &answer); err != nil {
		return err
	}
	if answer.Refusal != "" {
		return fmt.Errorf("refused: %s", answer.Refusal)
	}
	if _, err := t.agreeVersion(c, node, versionRange{answer.Version, answer.Version}); err != nil {
		return err
	}
	if _, err := t.matchCluster(c, node, answer.Cluster); err != nil {
		return err
	}
	return c.SetDeadline(time.Time{})
}

// handshakeAsListener is the listener's half of the handshake.
func (t *Transport) handshakeAsListener(c *conn) (hello, error) {
	var h hello
	if err := t.secure(c, false); err != nil {
		return h, err
	}
	if err := readJSON(c, &h); err != nil {
		return h, err
	}
	answer, refusal := t.checkHello(c, h)
	if refusal != nil {
		answer.Refusal = refusal.Error()
	}
	if err := errors.Join(refusal, writeJSON(c, answer)); err != nil {
		return h, err
	}
	return h, c.SetDeadline(time.Time{})
}

func (t *Transport) checkHello(c *conn, h hello) (helloReply, error) {
	self := t.config.Node
	version, err := t.agreeVersion(c, h.From, h.Versions)
	if err != nil {
		return helloReply{}, err
	}
	if h.To != self {
		return helloReply{}, fmt.Errorf("this is node %q, not %q; check the peer list of node %q", self, h.To, h.From)
	}
	cluster, err := t.matchCluster(c, h.From, h.Cluster)
	if err != nil {
		return helloReply{}, err
	}
	if l := t.listener(h.Channel); !h.Channel.carriesCalls() && (l == nil || l.ctx.Err() != nil) {
		return helloReply{}, fmt.Errorf("node %q does not serve the channel %q", self, h.Channel)
	}
	if c.release, err = t.takeSocket(h.Channel, h.Shared); err != nil {
		return helloReply{}, err
	}
	return helloReply{Version: version, Cluster: cluster}, nil
}

// agreeVersion gives a connection the highest version that both ends speak, which it keeps for life.
func (t *Transport) agreeVersion(c *conn, node string, theirs versionRange) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ours := t.versions
	c.version = min(ours.Max, theirs.Max)
	if c.version < max(ours.Min, theirs.Min) {
		return 0, fmt.Errorf("node %q speaks peer protocol versions %d to %d and node %q speaks %d to %d; "+
			"upgrade one release at a time", t.config.Node, ours.Min, ours.Max, node, theirs.Min, theirs.Max)
	}
	return c.version, nil
}

// RequireVersion closes the connections that agreed on a lower version, and refuses lower versions from now on.
// A node calls it once its cluster is upgraded, since an older release would misread the new messages.
func (t *Transport) RequireVersion(version int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.versions.Min = max(t.versions.Min, version)
	for c := range t.conns {
		if c.version != 0 && c.version < version {
			c.socket.Close()
		}
	}
}

// matchCluster notes the other end's cluster and returns ours.
func (t *Transport) matchCluster(c *conn, node, theirs string) (string, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	c.cluster = theirs
	if clustersDiffer(t.cluster, theirs) {
		return "", fmt.Errorf("node %q belongs to cluster %q and node %q to another cluster, %q",
			t.config.Node, t.cluster, node, theirs)
	}
	return t.cluster, nil
}

// clustersDiffer lets a blank node talk to anyone, since it must to join.
func clustersDiffer(a, b string) bool { return a != "" && b != "" && a != b }

// secure sets the handshake's deadline and takes its first two steps.
func (t *Transport) secure(c *conn, dialling bool) error {
	if err := c.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return err
	}
	keys, wrap := t.keys.Load(), tls.Server
	if dialling {
		wrap = tls.Client
	}
	encrypt, err := greet(c, !keys.dialsPlain, !dialling && keys.takesPlain && keys.tls != nil)
	if err != nil || !encrypt {
		return err
	}
	secured := wrap(c.socket, keys.tls)
	c.Conn = secured
	err = secured.Handshake()
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" {
		return fmt.Errorf("%w (%w)", errWrongSecret, err)
	} else if err != nil {
		return err
	}
	return t.noteShown(c, secured.ConnectionState().PeerCertificates[0])
}

// greet takes the first step, and reports whether TLS follows. If acceptsBoth is set, the other end
// decides that.
func greet(c *conn, hasSecret, acceptsBoth bool) (encrypt bool, err error) {
	if !acceptsBoth {
		if err := writeGreeting(c, hasSecret); err != nil {
			return false, err
		}
	}
	theirs := make([]byte, len(magic)+1)
	switch n, err := io.ReadFull(c, theirs); {
	case n == 0:
		return false, fmt.Errorf("%w: %w", errSaidNothing, err)
	case err != nil || string(theirs[:len(magic)]) != magic || theirs[len(magic)] > 1:
		return false, errors.New("the other end does not speak Weir's peer protocol")
	}
	encrypt = theirs[len(magic)] == 1
	if acceptsBoth {
		return encrypt, writeGreeting(c, encrypt)
	} else if encrypt != hasSecret {
		return false, errors.New("only one of the two nodes has a cluster secret")
	}
	return encrypt, nil
}

func writeGreeting(c *conn, hasSecret bool) error {
	greeting := magic + "\x00"
	if hasSecret {
		greeting = magic + "\x01"
	}
	if _, err := io.WriteString(c, greeting); err != nil {
		return fmt.Errorf("%w: %w", errSaidNothing, err)
	}
	return nil
}

func writeJSON(w io.Writer, value any) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	if len(body) > maxHelloBytes {
		return errHelloSize(len(body))
	}
	_, err = w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(body))), body...))
	return err
}

func readJSON(r io.Reader, value any) error {
	var prefix [2]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return fmt.Errorf("read the handshake: %w", err)
	}
	size := int(binary.BigEndian.Uint16(prefix[:]))
	if size > maxHelloBytes {
		return errHelloSize(size)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return fmt.Errorf("read the handshake: %w", err)
	}
	if err := json.Unmarshal(body, value); err != nil {
		return fmt.Errorf("malformed handshake: %w", err)
	}
	return nil
}

func errHelloSize(size int) error {
	return fmt.Errorf("a handshake of %d bytes is over the limit of %d", size, maxHelloBytes)
}
