package h1

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/codec/socket"
)

// Upgrade ends the exchange after a 101 response and returns the connection,
// which the caller now owns.
func (s *stream) Upgrade() io.ReadWriteCloser {
	early := bytes.NewReader(bytes.Clone(s.in.unread()))
	s.end()
	return &upgraded{wire: s.conn.wire, in: io.MultiReader(early, s.conn.wire)}
}

type upgraded struct {
	wire   *socket.Wire
	closed atomic.Bool
	readMu sync.Mutex // queues concurrent reads, as a net.Conn does; nothing else waits for it
	in     io.Reader
}

func (u *upgraded) Read(p []byte) (int, error) {
	u.readMu.Lock()
	defer u.readMu.Unlock()
	n, err := u.in.Read(p)
	// Close says TLS's goodbye before it closes the socket, and the server's
	// answer to that can come in between.
	if u.closed.Load() {
		return 0, net.ErrClosed
	}
	return n, err
}

func (u *upgraded) Write(p []byte) (int, error) { return u.wire.Write(p) }

func (u *upgraded) Close() error {
	u.closed.Store(true)
	return u.wire.Close()
}

// CloseWrite ends the outgoing half of the connection.
func (u *upgraded) CloseWrite() error {
	if half, ok := u.wire.Public().(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return fmt.Errorf("CloseWrite: %w", http.ErrNotSupported)
}
