package http3

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/net/ipv4"
)

// A socket is one connection's UDP socket, which notes the traffic that passes.
//
// It is connected. So Dialer.Control sees both the socket and its address, no
// packet can go anywhere else, and a port that has closed is reported at once.
type socket struct {
	*net.UDPConn
	batches *ipv4.PacketConn // it reads IPv6 too
	opened  time.Time

	heardAt atomic.Int64                  // when the last packet arrived, since opened
	owed    atomic.Bool                   // a packet has been sent since then
	sent    chan struct{}                 // has a value if one has been sent since it was last emptied
	awaited atomic.Pointer[chan struct{}] // to close at the next packet
}

func dialSocket(ctx context.Context, dialer net.Dialer, ip netip.AddrPort) (*socket, error) {
	if local, ok := dialer.LocalAddr.(*net.TCPAddr); ok && local != nil {
		dialer.LocalAddr = &net.UDPAddr{IP: local.IP, Zone: local.Zone}
	}
	c, err := dialer.DialContext(ctx, "udp", ip.String())
	if err != nil {
		return nil, err
	}
	udp := c.(*net.UDPConn)
	return &socket{UDPConn: udp, batches: ipv4.NewPacketConn(udp), opened: time.Now(), sent: make(chan struct{}, 1)}, nil
}

// quiet returns how long ago the last packet arrived.
func (s *socket) quiet() time.Duration { return time.Since(s.opened) - time.Duration(s.heardAt.Load()) }

// nextPacket returns a channel that closes when a packet arrives.
func (s *socket) nextPacket() <-chan struct{} {
	for {
		if c := s.awaited.Load(); c != nil {
			return *c
		}
		c := make(chan struct{})
		if s.awaited.CompareAndSwap(nil, &c) {
			return c
		}
	}
}

// received follows each read, and reports whether to read again.
func (s *socket) received(err error) (again bool) {
	if err != nil {
		// EMSGSIZE is a router's report that one packet was too large.
		return isLoss(err) || errors.Is(err, syscall.EMSGSIZE)
	}
	s.heardAt.Store(int64(time.Since(s.opened)))
	s.owed.Store(false)
	if c := s.awaited.Swap(nil); c != nil {
		close(*c)
	}
	return false
}

// sending precedes each write.
func (s *socket) sending() {
	s.owed.Store(true)
	select {
	case s.sent <- struct{}{}:
	default:
	}
}

// isLoss reports whether err may pass, as TCP assumes, and need not end the connection.
func isLoss(err error) bool {
	return errors.Is(err, syscall.ENETUNREACH) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENOBUFS)
}

// quic-go uses the next two methods where the system allows, and otherwise the two after.

func (s *socket) ReadBatch(messages []ipv4.Message, flags int) (int, error) {
	for {
		n, err := s.batches.ReadBatch(messages, flags)
		if !s.received(err) {
			return n, err
		}
	}
}

func (s *socket) WriteMsgUDP(p, oob []byte, _ *net.UDPAddr) (n, oobn int, err error) {
	s.sending()
	n, oobn, err = s.UDPConn.WriteMsgUDP(p, oob, nil)
	if isLoss(err) {
		return len(p), len(oob), nil
	}
	return n, oobn, err
}

func (s *socket) ReadFrom(p []byte) (int, net.Addr, error) {
	for {
		n, from, err := s.UDPConn.ReadFrom(p)
		if !s.received(err) {
			return n, from, err
		}
	}
}

func (s *socket) WriteTo(p []byte, _ net.Addr) (int, error) {
	n, _, err := s.WriteMsgUDP(p, nil, nil)
	return n, err
}
