package testkit

import (
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
)

// A UDPRelay forwards datagrams between clients and one server, all on loopback.
type UDPRelay struct {
	front *net.UDPConn
	drop  atomic.Pointer[func(toServer bool) bool]
	// FromClients counts their datagrams, dropped or not, and Clients their sockets.
	FromClients, Clients atomic.Int64
}

// StartUDPRelay listens on addr until cleanup.
func StartUDPRelay(t testing.TB, addr, server string) *UDPRelay {
	t.Helper()
	front, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(addr)))
	if err != nil {
		t.Fatal(err)
	}
	r := &UDPRelay{front: front}
	r.Unblock()
	done := make(chan struct{})
	go func() {
		defer close(done)
		r.run(net.UDPAddrFromAddrPort(netip.MustParseAddrPort(server)))
	}()
	t.Cleanup(func() {
		front.Close()
		<-done
	})
	return r
}

// Port is where clients reach the relay.
func (r *UDPRelay) Port() int { return r.front.LocalAddr().(*net.UDPAddr).Port }

// DropIf drops each datagram for which drop, called from any goroutine, is true.
func (r *UDPRelay) DropIf(drop func(toServer bool) bool) { r.drop.Store(&drop) }

func (r *UDPRelay) Block()   { r.DropIf(func(bool) bool { return true }) }
func (r *UDPRelay) Unblock() { r.DropIf(func(bool) bool { return false }) }

const udpBuffer = 4 << 20

func (r *UDPRelay) run(server *net.UDPAddr) {
	var answering sync.WaitGroup
	defer answering.Wait()
	r.front.SetReadBuffer(udpBuffer)
	backs := map[netip.AddrPort]*net.UDPConn{}
	packet := make([]byte, 2048)
	for {
		n, client, err := r.front.ReadFromUDPAddrPort(packet)
		if err != nil {
			return
		}
		r.FromClients.Add(1)
		back := backs[client]
		if back == nil {
			back = Must(net.ListenUDP("udp", &net.UDPAddr{IP: server.IP}))
			defer back.Close()
			back.SetReadBuffer(udpBuffer)
			backs[client] = back
			r.Clients.Add(1)
			answering.Go(func() { r.answer(back, client) })
		}
		if !(*r.drop.Load())(true) {
			back.WriteToUDP(packet[:n], server)
		}
	}
}

func (r *UDPRelay) answer(back *net.UDPConn, client netip.AddrPort) {
	packet := make([]byte, 2048)
	for {
		n, err := back.Read(packet)
		if err != nil {
			return
		}
		if !(*r.drop.Load())(false) {
			r.front.WriteToUDPAddrPort(packet[:n], client)
		}
	}
}
