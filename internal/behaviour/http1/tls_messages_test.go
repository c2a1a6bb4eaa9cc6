package http1_test

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/tls"
	"encoding/binary"
	"encoding/hex"
	"hash"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/codec/socket"
	. "github.com/sluice/sluice/internal/testkit"
)

const (
	alertRecord     = 21
	handshakeRecord = 22
	dataRecord      = 23

	helloRequest       = "\x00\x00\x00\x00"
	keyUpdateRequested = "\x18\x00\x00\x01\x01"
)

// A forger is the server's end of a TLS connection that has answered one
// request. It seals records that crypto/tls never sends, with the logged keys.
type forger struct {
	net.Conn // the socket
	secure   *tls.Conn
	written  bytes.Buffer
	keyLog   bytes.Buffer

	secret   []byte // in TLS 1.3
	hash     func() hash.Hash
	aead     cipher.AEAD
	iv       []byte
	sequence uint64
}

func (f *forger) Write(p []byte) (int, error) {
	f.written.Write(p)
	return f.Conn.Write(p)
}

func (f *forger) takeRequest() error {
	_, err := f.secure.Read(make([]byte, 4096))
	return err
}

// logged returns the client's random and the secret with the given label.
func (f *forger) logged(label string) (random, secret []byte) {
	_, line, _ := strings.Cut(f.keyLog.String(), label)
	words := strings.Fields(line)
	return Must(hex.DecodeString(words[0])), Must(hex.DecodeString(words[1]))
}

func (f *forger) useKey(key, iv []byte, sequence uint64) {
	f.aead = Must(cipher.NewGCM(Must(aes.NewCipher(key))))
	f.iv = iv
	f.sequence = sequence
}

// deriveKeys12 follows RFC 5246, section 6.3.
func (f *forger) deriveKeys12() {
	clientRandom, master := f.logged("CLIENT_RANDOM")
	seed := slices.Concat([]byte("key expansion"), f.written.Bytes()[11:43], clientRandom)
	mac := func(parts ...[]byte) []byte {
		h := hmac.New(sha256.New, master)
		h.Write(slices.Concat(parts...))
		return h.Sum(nil)
	}
	block := slices.Concat(mac(mac(seed), seed), mac(mac(mac(seed)), seed))
	f.useKey(block[16:32], block[36:40], 2) // after Finished and the response
}

// expand follows RFC 8446, section 7.1.
func (f *forger) expand(label string, size int) []byte {
	info := string([]byte{0, byte(size), byte(6 + len(label))}) + "tls13 " + label + "\x00"
	return Must(hkdf.Expand(f.hash, f.secret, info, size))
}

func (f *forger) useSecret(secret []byte, sequence uint64) {
	f.secret = secret
	f.hash = sha256.New
	keySize := 16
	if len(secret) > sha256.Size {
		f.hash = sha512.New384
		keySize = 32
	}
	f.useKey(f.expand("key", keySize), f.expand("iv", 12), sequence)
}

func (f *forger) seal(kind byte, text string) []byte {
	header := func(kind byte, size int) []byte {
		return binary.BigEndian.AppendUint16([]byte{kind, 3, 3}, uint16(size))
	}
	number := binary.BigEndian.AppendUint64(nil, f.sequence)
	f.sequence++
	if f.secret == nil {
		sealed := f.aead.Seal(nil, slices.Concat(f.iv, number), []byte(text), slices.Concat(number, header(kind, len(text))))
		return slices.Concat(header(kind, len(number)+len(sealed)), number, sealed)
	}
	nonce := slices.Clone(f.iv)
	for i, b := range number {
		nonce[4+i] ^= b
	}
	outer := header(dataRecord, len(text)+1+f.aead.Overhead())
	return f.aead.Seal(slices.Clone(outer), nonce, append([]byte(text), kind), outer)
}

// idleForgedConn leaves a client with one idle connection, to a forger. Any
// later connection answers "new".
func idleForgedConn(t *testing.T, version uint16) (client *http.Client, url string, first *forger) {
	l := Listen(t, "127.0.0.1:0")
	ready := make(chan *forger, 1)
	var conns atomic.Int32
	AcceptEach(t, l, func(c net.Conn) {
		f := &forger{Conn: c}
		f.secure = tls.Server(f, &tls.Config{
			Certificates: []tls.Certificate{ServerCert}, MaxVersion: version, SessionTicketsDisabled: true, KeyLogWriter: &f.keyLog,
			CipherSuites: []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256},
		})
		if f.takeRequest() != nil {
			return
		}
		io.WriteString(f.secure, wireSized("", "new"))
		if conns.Add(1) == 1 {
			ready <- f
		}
		<-t.Context().Done()
	})
	tr := NewTransport(t, HTTPS1)
	tr.TLSClientConfig.Renegotiation = tls.RenegotiateFreelyAsClient
	client = &http.Client{Transport: tr}
	url = "https://" + l.Addr().String()
	Get(t, client, url)
	first = Await(t, ready)
	switch first.secure.ConnectionState().CipherSuite {
	case tls.TLS_CHACHA20_POLY1305_SHA256:
		t.Skip("the forger knows only AES")
	case tls.TLS_AES_128_GCM_SHA256, tls.TLS_AES_256_GCM_SHA384:
		_, secret := first.logged("SERVER_TRAFFIC_SECRET_0")
		first.useSecret(secret, 1)
	default:
		first.deriveKeys12()
	}
	return client, url, first
}

// postInBackground delivers the body or error of a request that is never sent twice.
func postInBackground(t *testing.T, client *http.Client, url string) <-chan string {
	req := NewRequest(t, "POST", url, nil)
	result := make(chan string, 1)
	go func() {
		body, err := Fetch(client, req)
		if err != nil {
			body = err.Error()
		}
		result <- body
	}()
	return result
}

func TestHelloRequestOnAnIdleConnectionCostsOnlyTheConnection(t *testing.T) {
	client, url, f := idleForgedConn(t, tls.VersionTLS12)
	f.Write(f.seal(handshakeRecord, helloRequest))
	if socket.Wrap(f.Conn).SendCapacity() == 0 {
		// The portable path learns of it from a pending read, and so may
		// rightly send a request first.
		Eventually(t, "the idle connection to be dropped", func() bool { return client.Transport.(*sluice.Transport).Stats().Total.HTTP1.Idle == 0 })
	}
	AssertEqual(t, "response", Await(t, postInBackground(t, client, url)), "new")
}

func TestCancelEndsARenegotiation(t *testing.T) {
	client, url, f := idleForgedConn(t, tls.VersionTLS12)
	ctx, cancel := context.WithCancel(t.Context())
	result := FetchInBackground(client, NewRequest(t, "GET", url, nil).WithContext(ctx))
	f.takeRequest()
	f.Write(f.seal(handshakeRecord, helloRequest))
	kind := make([]byte, 1)
	Must(f.Conn.Read(kind))
	AssertEqual(t, "the client's answer", kind[0], handshakeRecord)
	cancel()
	AssertErrorIs(t, Await(t, result), context.Canceled)
}

func TestHarmlessTLSMessagesKeepAnIdleConnection(t *testing.T) {
	keyUpdate := func(f *forger) []byte {
		record := f.seal(handshakeRecord, keyUpdateRequested)
		f.useSecret(f.expand("traffic upd", len(f.secret)), 0)
		return record
	}
	warning := func(f *forger) []byte { return f.seal(alertRecord, "\x01\x70") }
	for name, tc := range map[string]struct {
		version  uint16
		message  func(*forger) []byte
		withheld int // bytes of it that come only after the request
	}{
		"key update":        {tls.VersionTLS13, keyUpdate, 0},
		"part of a record":  {tls.VersionTLS13, keyUpdate, 7},
		"warning":           {tls.VersionTLS12, warning, 0},
		"part of a warning": {tls.VersionTLS12, warning, 7},
	} {
		t.Run(name, func(t *testing.T) {
			client, url, f := idleForgedConn(t, tc.version)
			record := tc.message(f)
			f.Write(record[:len(record)-tc.withheld])
			result := postInBackground(t, client, url)
			if err := f.takeRequest(); err != nil {
				t.Fatal(err)
			}
			f.Write(record[len(record)-tc.withheld:])
			f.Write(f.seal(dataRecord, wireSized("", "old")))
			AssertEqual(t, "response", Await(t, result), "old")
		})
	}
}
