package main

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func saved(t *testing.T, content []byte) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(file, content, 0o600))
	return file
}

func TestKeyFilesAreReadAsPeopleSaveThem(t *testing.T) {
	raw := "\xff\xfe" + strings.Repeat("\x81\x4e", 14) + " \n"
	for content, want := range map[string]string{
		"key": "key", "key\n": "key", "\ufeffkey \r\n\r\n": "key", "a\r\nb\r\n": "a\nb",
		"\xff\xfek\x00e\x00y\x00\r\x00\n\x00": "key",
		"\x80key\n":                           "\x80key\n", raw: raw,
	} {
		if got, err := readKey("--flag", saved(t, []byte(content))); string(got) != want {
			t.Errorf("%q gave %q, %v; want %q", content, got, err, want)
		}
	}
	if _, err := readKey("--flag", "the-secret-itself"); err == nil || strings.Contains(err.Error(), "itself") {
		t.Errorf("a secret in place of a file: %v", err)
	}
}

// selfSigned returns a file with a certificate for 127.0.0.1 and its key.
func selfSigned(t *testing.T) string {
	key, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader) // crypto/rand doesn't fail
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, keyErr := x509.MarshalPKCS8PrivateKey(key)
	must(t, errors.Join(certErr, keyErr))
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	return saved(t, slices.Concat(certPEM, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})))
}

func TestFromKeysToMessagesWithTokensAndTLS(t *testing.T) {
	skipIfShort(t, "it starts about 30 processes")
	dir, pair := t.TempDir(), selfSigned(t)
	secretKey := filepath.Join(dir, "secret")
	private, public := filepath.Join(dir, "private"), filepath.Join(dir, "public")
	weir(t, "", "token", "secret-key", secretKey).prints("")
	weir(t, "", "token", "key-pair", private, public).prints("")
	weir(t, "", "token", "secret-key", private).fails(exitFailure, "exists")
	weir(t, "", "token", "create", "app", "--private-key", public).
		fails(exitFailure, "not an RSA, ECDSA or Ed25519 private key")
	weir(t, "", "token", "create", "app", "--secret-key", private).fails(exitFailure, "--private-key")
	weir(t, "", "token", "create", "app", "--secret-key", secretKey, "--expires", "0d").fails(exitUsage, "at least 1s")
	if info, err := os.Stat(private); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the private key: %v, %v", info, err)
	}
	root := saved(t, []byte(weir(t, "", "token", "create", "root", "--secret-key", secretKey).succeeds()))
	app := weir(t, "", "token", "create", "app", "--private-key", private, "--expires", "30d").succeeds()
	app = strings.TrimSpace(app)

	node := newNode(t, "--token-secret-key", secretKey, "--token-public-key", public, "--superusers", "other, root",
		"--tls-cert", pair, "--tls-key", pair, "--log-level", "debug")
	must(t, node.Start())
	health := weir(t, "", "health", "--wait", "2m") // as in the node's container
	health.Env = append(health.Env, "WEIR_HTTP_ADDR="+node.HTTPAddr)
	health.prints("ready\n")

	urls := []string{"pulsar+ssl://" + node.PulsarAddr, "tls://" + node.NATSAddr, "https://" + node.HTTPAddr}
	weir(t, urls[0], "namespace", "grant", "public/default", "app", "produce,consume", "admin", "--tls-ca", pair,
		"--token-file", root).prints("")
	weir(t, urls[1], "namespace", "grants", "--tls-ca", pair, "--token-file", root).shows("produce,consume,admin")
	for i, url := range urls {
		topic := "t" + string(rune('a'+i))
		weir(t, url, "produce", topic, "hello", "--tls-ca", pair, "--token", app).succeeds()
		weir(t, url, "consume", topic, "--count", "1", "--tls-ca", pair, "--token", app).prints("hello\n")
		weir(t, url, "produce", topic, "hello", "--tls-ca", pair).fails(exitFailure, "token")
		weir(t, url, "produce", topic, "hello", "--token", app).fails(exitFailure, "certificate")
	}
	weir(t, node.PulsarURL(), "produce", "t", "hello").fails(exitFailure, "pulsar+ssl://")
	weir(t, node.HTTPURL(), "topic", "list").fails(exitFailure, "https://")
	weir(t, urls[2], "cluster", "status", "--tls-ca", pair, "--token", app).fails(exitFailure, "not a superuser")
	weir(t, urls[2], "namespace", "revoke", "public/default", "app", "--tls-ca", pair, "--token-file", root).prints("")
	for _, url := range urls {
		weir(t, url, "consume", "ta", "--tls-ca", pair, "--token", app).fails(exitFailure, "no right")
	}
	log, _ := os.ReadFile(node.LogFile)
	key, _ := readKey("", secretKey)
	if !bytes.Contains(log, []byte(`"role":"root"`)) || bytes.Contains(log, []byte("eyJ")) || bytes.Contains(log, key) {
		t.Errorf("the log should name roles, and hold no token or key:\n%s", log)
	}
}

func TestAFlagWinsOverTheVariableOfItsAlternative(t *testing.T) {
	private, public := filepath.Join(t.TempDir(), "private"), filepath.Join(t.TempDir(), "public")
	weir(t, "", "token", "key-pair", private, public).succeeds()
	run := weir(t, "", "token", "create", "role", "--private-key", private)
	run.Env = append(run.Env, "WEIR_SECRET_KEY=missing")
	run.succeeds()
	weir(t, "", "token", "create", "role", "--private-key", private, "--secret-key", private).
		fails(exitUsage, "together")
}
