package h1

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"sync"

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
	readMu sync.Mutex // a net.Conn allows concurrent reads
	in     io.Reader
}

func (u *upgraded) Read(p []byte) (int, error) {
	u.readMu.Lock()
	defer u.readMu.Unlock()
	return u.in.Read(p)
}

func (u *upgraded) Write(p []byte) (int, error) { return u.wire.Write(p) }
func (u *upgraded) Close() error                { return u.wire.Close() }

// CloseWrite ends the outgoing half of the connection.
func (u *upgraded) CloseWrite() error {
	if half, ok := u.wire.Public().(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return fmt.Errorf("CloseWrite: %w", http.ErrNotSupported)
}
