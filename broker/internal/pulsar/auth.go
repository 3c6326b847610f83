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
var challenge = wire.Encode(wire.TypeChallenge, &wire.Exchange{
	Proof: &wire.Exchange_Proof{Method: new(tokenMethod), Data: []byte("PulsarAuthRefresh")},
})

// admit judges a CONNECT. A relayed one is judged twice: the owner sees the token itself, and
// takes no word for a role.
func (c *conn) admit(connect *wire.Connect) (auth.Identity, error) {
	if err := gate.Refusal(c.socket); err != nil {
		return auth.Identity{}, refuse(wire.Code_TooManyRequests, "%v", err)
	}
	id, err := c.server.config.Guard.Authenticate(string(connect.Credentials))
	if method := connect.GetAuthMethod(); err != nil && method != tokenMethod && method != "none" && method != "" {
		return id, refuse(wire.Code_Unauthenticated, "Weir authenticates by token, not by %.20q", method)
	} else if err != nil {
		return id, refuse(wire.Code_Unauthenticated, "%v", err)
	}
	return id, nil
}

// expel ends a connection that has lost its standing. Its client comes back for what it may still do.
func (c *conn) expel(cause error) {
	code := wire.Code_Unauthenticated
	if _, denied := errors.AsType[*auth.Denial](cause); denied {
		code = wire.Code_Forbidden
	}
	c.logEnd(c.refuseConnection(refuse(code, "%v", cause)))
	c.cancel()
}

func (c *conn) refreshToken(r *wire.Exchange, _ int) {
	if err := c.access.Refresh(string(r.Proof.GetData())); err != nil {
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
