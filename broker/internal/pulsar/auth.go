package pulsar

import (
	"context"
	"errors"

	"github.com/weir/weir/broker/internal/auth"
	"github.com/weir/weir/broker/internal/gate"
	"github.com/weir/weir/broker/internal/naming"
	"github.com/weir/weir/broker/internal/pulsar/wire"
)

const tokenMethod = "token"

// challenge asks for a new token. Java fetches one only if it is asked in these words.
var challenge = wire.Encode(wire.TypeAuthChallenge, &wire.CommandAuthChallenge{
	Challenge: &wire.AuthData{AuthMethodName: new(tokenMethod), AuthData: []byte("PulsarAuthRefresh")},
})

// admit judges a CONNECT. A relayed one is judged twice: the owner sees the token itself, and
// takes no word for a role.
func (c *conn) admit(connect *wire.CommandConnect) (auth.Identity, error) {
	if err := gate.Refusal(c.socket); err != nil {
		return auth.Identity{}, refuse(wire.ServerError_TooManyRequests, "%v", err)
	}
	id, err := c.server.config.Guard.Authenticate(string(connect.AuthData))
	if method := connect.GetAuthMethodName(); err != nil && method != tokenMethod && method != "none" && method != "" {
		return id, refuse(wire.ServerError_AuthenticationError, "Weir authenticates by token, not by %.20q", method)
	} else if err != nil {
		return id, refuse(wire.ServerError_AuthenticationError, "%v", err)
	}
	return id, nil
}

// expel ends a connection that has lost its standing. Its client comes back for what it may still do.
func (c *conn) expel(cause error) {
	code := wire.ServerError_AuthenticationError
	if _, denied := errors.AsType[*auth.Denial](cause); denied {
		code = wire.ServerError_AuthorizationError
	}
	c.logEnd(c.refuseConnection(refuse(code, "%v", cause)))
	c.cancel()
}

func (c *conn) refreshToken(r *wire.CommandAuthResponse, _ int) {
	if err := c.access.Refresh(string(r.Response.GetAuthData())); err != nil {
		c.expel(err)
	}
}

// topicName is how a request that ends with its answer gets at a topic.
func (c *conn) topicName(ctx context.Context, text string, right auth.Right) (naming.Topic, error) {
	name, err := naming.ParseTopic(text)
	if err != nil {
		return "", err
	}
	return name, c.access.Check(ctx, right, name.Namespace())
}

// authorize comes before a session touches its topic. Commands that name the session need no more.
func (s *session) authorize(ctx context.Context) error {
	if err := s.conn.access.Check(ctx, s.table.right, s.topic.Namespace()); err != nil {
		return err
	}
	return s.conn.access.Hold(s.table.right, s.topic.Namespace())
}
