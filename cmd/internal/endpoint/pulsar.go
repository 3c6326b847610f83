package endpoint

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"google.golang.org/protobuf/encoding/protowire"
)

// In Pulsar's protocol a command's body is in the field that has the number of its type.
const (
	pulsarConnect = 2
	pulsarError   = 14
)

// probeTimeout bounds what a silent host adds to the start of a command.
const probeTimeout = time.Second

// Pulsar returns a Pulsar client, silent unless it is given a logger. Given an HTTP endpoint, it looks topics up over HTTP.
func (e Endpoint) Pulsar(ctx context.Context, options pulsar.ClientOptions) (pulsar.Client, error) {
	config, err := e.tlsConfig()
	if err != nil {
		return nil, err
	}
	if err := e.greet(ctx, config.Clone()); err != nil {
		return nil, err
	}
	e.hosts = listening(ctx, e.hosts)
	options.URL = e.String()
	if options.Logger == nil {
		options.Logger = pulsarlog.DefaultNopLogger()
	}
	options.TLSConfig = config
	if e.Token != "" {
		options.Authentication = pulsar.NewAuthenticationToken(e.Token)
	}
	return pulsar.NewClient(options)
}

// listening leaves out the hosts that are down, unless all seem to be. Where nodes relay, the client
// takes its hosts in turn, and fails to open a producer or a consumer if that one is down.
func listening(ctx context.Context, hosts []string) []string {
	if len(hosts) == 1 {
		return hosts
	}
	dialer, up := net.Dialer{Timeout: probeTimeout}, make([]string, len(hosts))
	var probes sync.WaitGroup
	for i, host := range hosts {
		probes.Go(func() {
			if conn, err := dialer.DialContext(ctx, "tcp", host); err == nil {
				up[i] = host
				conn.Close()
			}
		})
	}
	probes.Wait()
	if up = slices.DeleteFunc(up, func(host string) bool { return host == "" }); len(up) == 0 {
		return hosts
	}
	return up
}

// greet shakes hands ahead of the stock Pulsar client, which would retry a refused token or an
// untrusted certificate until its timeout, and then not say why.
func (e Endpoint) greet(ctx context.Context, config *tls.Config) error {
	conn, host, err := e.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(dialTimeout))
	stream, hint := conn, "is it a Pulsar port, and without TLS? With TLS, use pulsar+ssl://"
	if e.scheme.secure {
		config.ServerName, _, _ = net.SplitHostPort(host)
		secure := tls.Client(conn, config)
		if err := secure.Handshake(); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return fmt.Errorf("no TLS with %s: %w; check the host's name and --tls-ca", e, err)
		}
		stream, hint = secure, "is it a Pulsar port?"
	}
	if e.Protocol() != Pulsar {
		return nil
	}
	connect := appendField(nil, 1, []byte("weir"))
	if e.Token != "" {
		connect = appendField(appendField(connect, 3, []byte(e.Token)), 5, []byte("token"))
	}
	command := appendField([]byte{1 << 3, pulsarConnect}, pulsarConnect, connect)
	frame := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(4+len(command))), uint32(len(command)))
	var sizes struct{ Frame, Command uint32 }
	if _, err = stream.Write(append(frame, command...)); err == nil {
		err = binary.Read(stream, binary.BigEndian, &sizes)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil // A slow node is the stock client's to wait for, or to pass over.
	} else if err != nil {
		return fmt.Errorf("no handshake with %s: %w; %s", e, err, hint)
	}
	answer, _ := io.ReadAll(io.LimitReader(stream, int64(min(sizes.Command, maxReasonBytes))))
	if reason := field(field(answer, pulsarError), 3); reason != nil {
		return fmt.Errorf("%s refused the connection: %s", e, reason)
	}
	return nil
}

func appendField(b []byte, number protowire.Number, value []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(b, number, protowire.BytesType), value)
}

// field returns the bytes in one field of a protobuf message, or nil.
func field(message []byte, want protowire.Number) []byte {
	for {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return nil
		}
		if number == want && kind == protowire.BytesType {
			value, _ := protowire.ConsumeBytes(message[protowire.SizeTag(number):])
			return value
		}
		message = message[size:]
	}
}
