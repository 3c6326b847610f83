package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/golang-jwt/jwt/v5"
)

// minSecretBytes is the shortest secret key that a node accepts.
const minSecretBytes = 32

type tokenCommand struct {
	SecretKey tokenSecretKeyCommand `cmd:"" help:"Make a secret key, which both signs and verifies tokens."`
	KeyPair   tokenKeyPairCommand   `cmd:"" help:"Make a private key that signs tokens, and the public key that nodes verify them with."`
	Create    tokenCreateCommand    `cmd:"" help:"Print a token for a role."`
}

type tokenSecretKeyCommand struct {
	File string `arg:"" help:"The file to write, for --token-secret-key."`
}

func (c *tokenSecretKeyCommand) Run(context.Context) error {
	return writeNew(c.File, 0o600, []byte(rand.Text()+rand.Text()+"\n"))
}

type tokenKeyPairCommand struct {
	Private string `arg:"" help:"The file to write the private key to. No node needs it."`
	Public  string `arg:"" help:"The file to write the public key to, for --token-public-key."`
}

func (c *tokenKeyPairCommand) Run(context.Context) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	private, _ := x509.MarshalPKCS8PrivateKey(key) // Both fail only for an unknown kind of key.
	public, _ := x509.MarshalPKIXPublicKey(key.Public())
	privatePEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})
	if err := writeNew(c.Private, 0o600, privatePEM); err != nil {
		return err
	}
	if err := writeNew(c.Public, 0o644, pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: public})); err != nil {
		return errors.Join(err, os.Remove(c.Private))
	}
	return nil
}

func writeNew(name string, mode fs.FileMode, content []byte) error {
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s exists, and replacing a key would void its tokens; name another file", name)
	} else if err != nil {
		return err
	}
	_, err = file.Write(content)
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, os.Remove(name))
	}
	return nil
}

type tokenCreateCommand struct {
	Role       string   `arg:"" help:"The role that the token's bearer has."`
	SecretKey  string   `xor:"key" required:"" placeholder:"FILE" help:"Sign with this secret key."`
	PrivateKey string   `xor:"key" required:"" placeholder:"FILE" help:"Sign with this RSA, ECDSA or Ed25519 key, in PEM or DER."`
	Expires    lifetime `placeholder:"DURATION" help:"How long the token lasts, such as 12h or 30d. Default: for ever."`
}

// lifetime is 0 only if it wasn't given.
type lifetime time.Duration

func (l *lifetime) UnmarshalText(text []byte) error {
	seconds, err := wholeUnits(string(text), time.Second)
	*l = lifetime(seconds) * lifetime(time.Second)
	if err == nil && seconds == 0 {
		return errors.New("a token must last at least 1s")
	}
	return err
}

func (c *tokenCreateCommand) Run(context.Context) error {
	if c.Role == "" {
		return errors.New("the role is empty")
	}
	claims := jwt.RegisteredClaims{Subject: c.Role}
	if c.Expires != 0 {
		claims.ExpiresAt = jwt.NewNumericDate(time.Now().Add(time.Duration(c.Expires)))
	}
	method, key, err := c.signer()
	if err != nil {
		return err
	}
	token, err := jwt.NewWithClaims(method, claims).SignedString(key)
	if err == nil {
		_, err = fmt.Println(token)
	}
	return err
}

func (c *tokenCreateCommand) signer() (jwt.SigningMethod, any, error) {
	if c.PrivateKey == "" {
		key, err := readKey("--secret-key", c.SecretKey)
		if err == nil && (len(key) < minSecretBytes || strings.Contains(string(key), "-----BEGIN")) {
			err = fmt.Errorf("--secret-key needs a secret of at least %d bytes; the key of a pair goes "+
				"to --private-key", minSecretBytes)
		}
		return jwt.SigningMethodHS256, key, err
	}
	der, err := readKey("--private-key", c.PrivateKey)
	if err != nil {
		return nil, nil, err
	}
	for block, rest := pem.Decode(der); block != nil; block, rest = pem.Decode(rest) {
		if strings.HasSuffix(block.Type, "PRIVATE KEY") {
			der = block.Bytes
		}
	}
	key, err := x509.ParsePKCS8PrivateKey(der)
	if err != nil {
		key, err = x509.ParsePKCS1PrivateKey(der)
	}
	if err != nil {
		key, err = x509.ParseECPrivateKey(der)
	}
	var method jwt.SigningMethod
	if err == nil {
		switch key := key.(type) {
		case *rsa.PrivateKey:
			method = jwt.SigningMethodRS256
		case *ecdsa.PrivateKey:
			method = jwt.GetSigningMethod(fmt.Sprint("ES", min(key.Params().BitSize, 512))) // ES512 is on P-521
		case ed25519.PrivateKey:
			method = jwt.SigningMethodEdDSA
		}
	}
	if method == nil {
		return nil, nil, fmt.Errorf("--private-key: %s is not an RSA, ECDSA or Ed25519 private key in PEM or DER, "+
			"without a passphrase", c.PrivateKey)
	}
	return method, key, nil
}
