package auth

import (
	"bytes"
	"encoding/json"
	"errors"

	"github.com/golang-jwt/jwt/v5"
)

// claims holds the claims of a token that Weir acts on: sub, exp and nbf.
//
// It matches their names exactly. By default encoding/json ignores case and lets the last match win, so anyone who
// could get an issuer to add a claim named "Sub" could choose their own role.
type claims struct{ jwt.RegisteredClaims }

// repeatedClaim is the error for a claim that has two different values. The issuer may have checked either one.
type repeatedClaim string

func (name repeatedClaim) Error() string {
	return "the token has its " + string(name) + " claim twice, with different values"
}

func (c *claims) UnmarshalJSON(data []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	if opening, err := decoder.Token(); err != nil || opening != json.Delim('{') {
		return errors.New("the claims are not an object")
	}
	fields := map[string]any{"sub": &c.Subject, "exp": &c.ExpiresAt, "nbf": &c.NotBefore}
	seen := map[string]json.RawMessage{}
	for decoder.More() {
		key, err := decoder.Token()
		if err != nil {
			return err
		}
		var value json.RawMessage
		if err := decoder.Decode(&value); err != nil {
			return err
		}
		name, _ := key.(string)
		if fields[name] == nil {
			continue
		}
		if earlier, repeated := seen[name]; repeated && !bytes.Equal(earlier, value) {
			return repeatedClaim(name)
		}
		seen[name] = value
		if err := json.Unmarshal(value, fields[name]); err != nil {
			return err
		}
	}
	return nil
}
