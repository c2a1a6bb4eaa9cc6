package testkit

import (
	"context"
	"net"
	"sync"
)

// A MemListener is a net.Listener whose connections are in memory, so that a
// synctest bubble can block on them. Make it inside the bubble.
type MemListener struct {
	Conns  chan net.Conn
	closed chan struct{}
	close  sync.Once
}

func NewMemListener() *MemListener {
	return &MemListener{Conns: make(chan net.Conn), closed: make(chan struct{})}
}

// DialContext connects to l, whatever the address.
func (l *MemListener) DialContext(ctx context.Context, _, _ string) (net.Conn, error) {
	client, server := MemPipe()
	var err error
	select {
	case l.Conns <- server:
		return client, nil
	case <-l.closed:
		err = net.ErrClosed
	case <-ctx.Done():
		err = ctx.Err()
	}
	client.Close()
	server.Close()
	return nil, &net.OpError{Op: "dial", Net: "memory", Err: err}
}

func (l *MemListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.Conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *MemListener) Close() error {
	l.close.Do(func() { close(l.closed) })
	return nil
}

func (l *MemListener) Addr() net.Addr { return memAddr{} }

type memAddr struct{}

func (memAddr) Network() string { return "memory" }

func (memAddr) String() string { return "example.test:8000" }
