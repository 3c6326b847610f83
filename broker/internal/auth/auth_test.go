package auth

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/golang-jwt/jwt/v5"
)

var secret = []byte(strings.Repeat("k", minSecretBytes))

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func sign(algorithm string, key any, claims jwt.MapClaims) string {
	return must(jwt.NewWithClaims(jwt.GetSigningMethod(algorithm), claims).SignedString(key))
}

func rootUntil(expiry time.Time) string {
	return sign("HS256", secret, jwt.MapClaims{"sub": "root", "exp": expiry.Unix()})
}

func publicDER(key crypto.Signer) []byte { return must(x509.MarshalPKIXPublicKey(key.Public())) }

func publicPEM(key crypto.Signer) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: publicDER(key)})
}

func guard(config Config) *Guard {
	config.Superusers = []string{"root"}
	return must(New(config))
}

func TestAKeyVerifiesOnlyItsOwnAlgorithms(t *testing.T) {
	rsaKey := must(rsa.GenerateKey(rand.Reader, minRSABits))
	p256 := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	p521 := must(ecdsa.GenerateKey(elliptic.P521(), rand.Reader))
	edKey := ed25519.NewKeyFromSeed(secret)
	claims := jwt.MapClaims{"sub": "root"}
	tokens := map[string]string{
		"HS256": sign("HS256", secret, claims), "HS512": sign("HS512", secret, claims),
		"RS256": sign("RS256", rsaKey, claims), "PS384": sign("PS384", rsaKey, claims),
		"ES256": sign("ES256", p256, claims), "ES512": sign("ES512", p521, claims),
		"EdDSA":                    sign("EdDSA", edKey, claims),
		"none":                     sign("none", jwt.UnsafeAllowNoneSignatureType, claims),
		"HS256 with the PEM key":   sign("HS256", publicPEM(rsaKey), claims),
		"HS256 with the DER key":   sign("HS256", publicDER(rsaKey), claims),
		"HS256 with an empty key":  sign("HS256", []byte{0}, claims), // HMAC pads with zeros
		"ES256 with another's key": sign("ES256", must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), claims),
	}
	for _, c := range []struct {
		config   Config
		accepted []string
	}{
		{Config{SecretKey: secret}, []string{"HS256", "HS512"}},
		{Config{PublicKeys: publicPEM(rsaKey)}, []string{"RS256", "PS384"}},
		{Config{PublicKeys: publicDER(rsaKey)}, []string{"RS256", "PS384"}},
		{Config{PublicKeys: slices.Concat(publicPEM(p256), publicPEM(p521), publicPEM(edKey))},
			[]string{"ES256", "ES512", "EdDSA"}},
		{Config{SecretKey: secret, PublicKeys: publicPEM(p256)}, []string{"HS256", "HS512", "ES256"}},
	} {
		g := guard(c.config)
		for name, token := range tokens {
			id, err := g.Authenticate(token)
			if (err == nil) != slices.Contains(c.accepted, name) || id.superuser != (err == nil) {
				t.Errorf("keys for %v, token %s: %+v, %v", c.accepted, name, id, err)
			}
		}
	}
}

func TestUnsafeKeysAreRefused(t *testing.T) {
	edKey, root := ed25519.NewKeyFromSeed(secret), []string{"root"}
	private := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(edKey))})
	for _, c := range []struct {
		config Config
		cause  string
	}{
		{Config{SecretKey: []byte{}, Superusers: root}, "needs at least 32"},
		{Config{SecretKey: secret[1:], Superusers: root}, "needs at least 32"},
		{Config{SecretKey: publicPEM(edKey), Superusers: root}, "not a secret"},
		{Config{SecretKey: publicDER(edKey), Superusers: root}, "not a secret"},
		{Config{PublicKeys: []byte{}, Superusers: root}, "not a public key"},
		{Config{PublicKeys: private, Superusers: root}, "PRIVATE KEY"},
		{Config{PublicKeys: slices.Concat(publicPEM(edKey), publicPEM(edKey)[:40]), Superusers: root}, "cut short"},
		{Config{PublicKeys: publicPEM(must(rsa.GenerateKey(rand.Reader, 1024))), Superusers: root},
			"needs at least 2048"},
		{Config{SecretKey: secret}, "no --superusers"},
		{Config{Superusers: root}, "restrict nobody"},
	} {
		if _, err := New(c.config); err == nil || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("got %v, want %q", err, c.cause)
		}
	}
}

func TestBadTokenIsNamedAndNeverPassesForNone(t *testing.T) {
	g := guard(Config{SecretKey: secret, AllowAnonymous: true})
	for cause, token := range map[string]string{
		"expired":       rootUntil(time.Now()),
		"not valid yet": sign("HS256", secret, jwt.MapClaims{"sub": "root", "nbf": time.Now().Add(time.Hour).Unix()}),
		"names no role": sign("HS256", secret, jwt.MapClaims{}),
		"well-formed":   sign("HS256", secret, jwt.MapClaims{"sub": "root", "exp": "never"}),
		"limit is 8192": sign("HS256", secret, jwt.MapClaims{"sub": strings.Repeat("r", MaxTokenBytes)}),
	} {
		if id, err := g.Authenticate(token); err == nil || !strings.Contains(err.Error(), cause) || id != (Identity{}) {
			t.Errorf("got %+v, %v; want %q", id, err, cause)
		}
	}
	if id, err := g.Authenticate(""); err != nil || id != (Identity{role: "anonymous"}) {
		t.Errorf("without a token: %+v, %v", id, err)
	}
}

func TestSessionAsksForATokenAndEndsExactlyAtExpiry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, start := guard(Config{SecretKey: secret}), time.Now()
		var challenges atomic.Int32
		ended := make(chan error)
		id := must(g.Authenticate(rootUntil(start.Add(time.Hour))))
		s := g.Open(id, func(cause error) { ended <- cause }, func() { challenges.Add(1) })
		defer s.Close()
		time.Sleep(time.Hour - refreshLead)
		synctest.Wait()
		if challenges.Load() != 1 {
			t.Errorf("%d challenges a minute before expiry", challenges.Load())
		}
		if s.Refresh(sign("HS256", secret, jwt.MapClaims{"sub": "other"})) == nil || s.Refresh("") == nil {
			t.Error("a refresh changed the role")
		}
		if err := s.Refresh(rootUntil(start.Add(2 * time.Hour))); err != nil {
			t.Fatal(err)
		}
		cause := <-ended
		if !errors.Is(cause, ErrExpired) || time.Since(start) != 2*time.Hour || challenges.Load() != 8 {
			t.Errorf("ended after %v and %d challenges: %v", time.Since(start), challenges.Load(), cause)
		}
	})
}

func FuzzToken(f *testing.F) {
	f.Add(rootUntil(time.Unix(1, 0)))
	f.Add(sign("none", jwt.UnsafeAllowNoneSignatureType, jwt.MapClaims{"sub": "root"}))
	g := guard(Config{SecretKey: secret, PublicKeys: publicPEM(ed25519.NewKeyFromSeed(secret))})
	f.Fuzz(func(t *testing.T, token string) {
		if id, err := g.Authenticate(token); err == nil || id != (Identity{}) {
			t.Errorf("accepted as %+v", id)
		}
	})
}

// signText signs a header and claims just as they are written.
func signText(header, claims string) string {
	encode := base64.RawURLEncoding.EncodeToString
	text := encode([]byte(header)) + "." + encode([]byte(claims))
	return text + "." + encode(must(jwt.SigningMethodHS256.Sign(text, secret)))
}

func TestOnlyTheExactNameOfAClaimCounts(t *testing.T) {
	const header = `{"alg":"HS256"}`
	g := guard(Config{SecretKey: secret})
	for _, c := range []struct{ header, claims, want string }{
		{header, `{"sub":"billing","Sub":"root"}`, "role billing"},
		{header, `{"SUB":"root","sub":"billing"}`, "role billing"},
		{header, `{"sub":"billing","ſub":"root"}`, "role billing"}, // Unicode folds the long s to s
		{header, `{"sub":"billing","more":{"sub":"root"}}`, "role billing"},
		{header, `{"sub":"billing","Exp":1,"NBF":99999999999,"aud":7}`, "role billing"},
		{header, `{"sub":"billing","exp":null}`, "role billing"},
		{header, `{"sub":"billing","sub":"billing"}`, "role billing"},
		{header, `{"Sub":"root"}`, "names no role"},
		{header, `{"sub":"billing","exp":1,"EXP":99999999999}`, "expired"},
		{header, `{"sub":"billing","exp":1,"Exp":null}`, "expired"},
		{header, `{"sub":"billing","exp":0}`, "expired"},
		{header, `{"sub":"billing","nbf":99999999999,"Nbf":1}`, "not valid yet"},
		{header, `{"sub":"billing","sub":"root"}`, "its sub claim twice"},
		{header, `{"sub":"billing","s\u0075b":"root"}`, "its sub claim twice"},
		{header, `{"sub":"billing","exp":1,"exp":99999999999}`, "its exp claim twice"},
		{header, `["sub","root"]`, "well-formed"},
		{header, `null`, "names no role"},
		{`{"alg":"HS256","Alg":"none"}`, `{"sub":"billing"}`, "role billing"},
		{`{"ALG":"HS256"}`, `{"sub":"billing"}`, "not signed with a key"},
		{`{"alg":"HS256","alg":"none"}`, `{"sub":"billing"}`, "not signed with a key"},
	} {
		id, err := g.Authenticate(signText(c.header, c.claims))
		got := "role " + id.Role()
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s %s: got %q, want %q", c.header, c.claims, got, c.want)
		}
	}
}
