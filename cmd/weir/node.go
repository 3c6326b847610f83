package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/weir/weir/cmd/internal/endpoint"
)

// nodeFlags belongs to every command that talks to a node.
type nodeFlags struct {
	URL       string `placeholder:"URL" help:"Any port of a node: pulsar://, nats:// or http://HOST:PORT. Default: this machine's node."`
	Token     string `placeholder:"TOKEN" xor:"token" help:"Authenticate with this token."`
	TokenFile string `placeholder:"FILE" xor:"token" help:"Authenticate with the token in this file."`
	TLSCA     string `name:"tls-ca" placeholder:"FILE" help:"Trust these PEM certificates in place of the system's."`
}

// endpoint returns the node, on its port for the preferred protocol unless the URL says otherwise.
func (f nodeFlags) endpoint(preferred endpoint.Protocol) (endpoint.Endpoint, error) {
	e, err := endpoint.Parse(f.URL, preferred)
	if err != nil {
		return e, err
	}
	e.CAFile = f.TLSCA
	e.Token, err = secret(f.Token, f.TokenFile)
	return e, err
}

// api returns a client of the node's HTTP port.
func (f nodeFlags) api(ctx context.Context) (*endpoint.API, error) {
	e, err := f.endpoint(endpoint.HTTP)
	if err != nil {
		return nil, err
	}
	return e.API(ctx)
}

// secret returns what file holds, without a byte order mark or final line ending, or value if no file is named.
func secret(value, file string) (string, error) {
	if file == "" {
		return value, nil
	}
	content, err := os.ReadFile(file)
	if err != nil {
		return "", err
	}
	value = strings.TrimRight(strings.TrimPrefix(string(content), "\ufeff"), "\r\n")
	if value == "" {
		return "", fmt.Errorf("%s is empty: it should hold a secret", file)
	}
	return value, nil
}
