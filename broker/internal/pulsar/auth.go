package pulsar

import (
	"context"
	"errors"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/errkind"
	"github.com/weir/weir/broker/internal/gate"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

const tokenMethod = "token"

// challenge asks for a new token. The Java client fetches one only if the challenge has exactly this data.
var challenge = wire.Encode(wire.TypeAuthChallenge, &wire.CommandAuthChallenge{
	Challenge: &wire.AuthData{AuthMethodName: new(tokenMethod), AuthData: []byte("PulsarAuthRefresh")},
})

// authenticate checks a CONNECT. A relayed one is checked twice, because the owner verifies the token itself and
// doesn't trust the relaying node to name the role.
func (c *conn) authenticate(connect *wire.CommandConnect) (auth.Identity, error) {
	if err := gate.Refusal(c.socket); err != nil {
		return auth.Identity{}, errkind.TooManyRequests.Errorf("%v", err)
	}
	id, err := c.server.config.Guard.Authenticate(string(connect.AuthData))
	method := connect.GetAuthMethodName()
	if err != nil && method != tokenMethod && method != "none" && method != "" {
		return id, errkind.Unauthenticated.Errorf("Weir authenticates by token, not by %.20q", method)
	} else if err != nil {
		return id, errkind.Unauthenticated.Errorf("%v", err)
	}
	return id, nil
}

// closeUnauthorized ends a connection whose token or rights are no longer valid. The client reconnects, and can
// then do whatever it is still allowed to.
func (c *conn) closeUnauthorized(cause error) {
	kind := errkind.Unauthenticated
	if _, denied := errors.AsType[*auth.Denial](cause); denied {
		kind = errkind.Forbidden
	}
	c.logEnd(c.refuseConnection(kind.Errorf("%v", cause)))
	c.cancel()
}

func (c *conn) refreshToken(r *wire.CommandAuthResponse, _ int) {
	if err := c.access.Refresh(string(r.Response.GetAuthData())); err != nil {
		c.closeUnauthorized(err)
	}
}

// topicName parses a topic name and checks that the client has the right. It serves requests that end with their
// answer; sessions use authorize.
func (c *conn) topicName(ctx context.Context, text string, right auth.Right) (naming.Topic, error) {
	name, err := naming.ParseTopic(text)
	if err != nil {
		return "", err
	}
	return name, c.access.Check(ctx, right, name.Namespace())
}

// authorize must succeed before a session uses its topic. Later commands that name the session need no check,
// because the connection is closed if it loses the right.
func (s *session) authorize(ctx context.Context) error {
	if err := s.conn.access.Check(ctx, s.table.right, s.topic.Namespace()); err != nil {
		return err
	}
	return s.conn.access.Hold(s.table.right, s.topic.Namespace())
}
