package peer

import (
	"crypto/ed25519"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
)

const (
	minSecretBytes = 16
	// Whoever reaches the port sees the public key and can test guesses
	// against it, so each guess is made costly. The salt has to be fixed:
	// nodes share nothing but the secret before they first meet.
	keyRounds = 200_000
	keySalt   = "weir peer key 1"
)

var errWrongSecret = errors.New("the two nodes have different cluster secrets")

// deriveTLS turns the secret into one key pair that all nodes share. Each end
// trusts exactly that key, so neither names nor clocks play a part.
func deriveTLS(secret string) (*tls.Config, error) {
	if len(secret) < minSecretBytes {
		return nil, fmt.Errorf("the cluster secret has %d bytes and needs at least %d; "+
			"`openssl rand -hex 32` makes a good one",
			len(secret), minSecretBytes)
	}
	seed, err := pbkdf2.Key(sha256.New, secret, []byte(keySalt), keyRounds, ed25519.SeedSize)
	if err != nil {
		return nil, fmt.Errorf("derive the peer key: %w", err)
	}
	key := ed25519.NewKeyFromSeed(seed)
	public := key.Public().(ed25519.PublicKey)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	if err != nil {
		return nil, fmt.Errorf("make the peer certificate: %w", err)
	}
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:                  tls.RequireAnyClientCert,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		InsecureSkipVerify:          true, // the check below takes the place of a chain
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 || !public.Equal(state.PeerCertificates[0].PublicKey) {
				return errWrongSecret
			}
			return nil
		},
	}, nil
}
