package brokertest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/golang-jwt/jwt/v5"

	"github.com/weir/weir/metadata"
)

var secretKey = []byte(rand.Text() + rand.Text())

// WithTokens makes a node ask for tokens, with root as its superuser.
func WithTokens(n *Node) {
	n.Config.TokenSecretKey, n.Config.Superusers = secretKey, []string{"root"}
	n.Config.ClusterSecret = "known to the nodes alone"
}

// Token returns a token for nodes that run WithTokens. It lasts for ever if expiry is zero.
func Token(role string, expiry time.Time) string {
	claims := jwt.RegisteredClaims{Subject: role}
	if !expiry.IsZero() {
		claims.ExpiresAt = jwt.NewNumericDate(expiry)
	}
	token, _ := jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString(secretKey) // can't fail
	return token
}

// Roles are those that GrantRoles sets up. The owner is an admin of tenant public, the next three
// have their rights on public/default, and the stranger has every right in other places.
var Roles = []string{"root", "owner", "admin", "producer", "consumer", "stranger"}

// GrantRoles gives the Roles their rights.
func (n *Node) GrantRoles() {
	n.t.Helper()
	for _, command := range []metadata.Command{
		metadata.PutTenant{Tenant: metadata.Tenant{Name: "public", AdminRoles: []string{"owner"}}},
		metadata.PutTenant{Tenant: metadata.Tenant{Name: "publi", AdminRoles: []string{"stranger"}}},
		metadata.CreateNamespace{
			Name: "public/other", Grants: map[string][]metadata.Action{"stranger": {metadata.Administer}},
		},
	} {
		if err := n.Group.Propose(Context(n.t), command); err != nil {
			n.t.Fatal(err)
		}
	}
	n.Grant("admin", metadata.Administer)
	n.Grant("producer", metadata.Produce)
	n.Grant("consumer", metadata.Consume)
}

// Grant replaces a role's rights on public/default.
func (n *Node) Grant(role string, actions ...metadata.Action) {
	n.t.Helper()
	grant := metadata.SetGrant{Namespace: metadata.DefaultNamespace, Role: role, Actions: actions}
	if err := n.Group.Propose(Context(n.t), grant); err != nil {
		n.t.Fatal(err)
	}
}

// Certificate is a self-signed certificate for 127.0.0.1, and its key.
type Certificate struct {
	CertPEM, KeyPEM []byte
	// Trust is for clients that accept this certificate and no other.
	Trust *tls.Config
}

// NewCertificate returns a certificate with a fresh key.
func NewCertificate(t testing.TB) Certificate {
	t.Helper()
	key, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader) // crypto/rand doesn't fail
	template := &x509.Certificate{
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(24 * time.Hour),
	}
	certDER, certErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	keyDER, keyErr := x509.MarshalPKCS8PrivateKey(key)
	if err := errors.Join(certErr, keyErr); err != nil {
		t.Fatal(err)
	}
	c := Certificate{
		CertPEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}),
		KeyPEM:  pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}),
		Trust:   &tls.Config{RootCAs: x509.NewCertPool()},
	}
	c.Trust.RootCAs.AppendCertsFromPEM(c.CertPEM)
	return c
}

// Serve is the Option that makes a node serve the certificate, from files of its own.
func (c Certificate) Serve(n *Node) {
	dir := n.t.TempDir()
	n.Config.TLSCertFile, n.Config.TLSKeyFile = filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem")
	err := errors.Join(os.WriteFile(n.Config.TLSCertFile, c.CertPEM, 0o600),
		os.WriteFile(n.Config.TLSKeyFile, c.KeyPEM, 0o600))
	if err != nil {
		n.t.Fatal(err)
	}
}

// PulsarClientAs is PulsarClient with a source of tokens and, unless trust is nil, TLS.
func PulsarClientAs(t testing.TB, url string, trust *tls.Config, token func() string) pulsar.Client {
	t.Helper()
	return newPulsarClient(t, pulsar.ClientOptions{
		URL: url, TLSConfig: trust,
		Authentication: pulsar.NewAuthenticationTokenFromSupplier(func() (string, error) { return token(), nil }),
	})
}

// As is a source of lasting tokens for a role.
func As(role string) func() string { return func() string { return Token(role, time.Time{}) } }
