package main

import (
	"io"
	"net"
	"net/http"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// relayRoundTrip is the latency that the delaying relay adds.
const relayRoundTrip = 90 * time.Millisecond

// relayTargets are the servers that the go-betweens lead to.
type relayTargets struct {
	Proxied string
	Distant []string
}

// relayAddresses says where the go-betweens listen.
type relayAddresses struct {
	Proxy   string            // a CONNECT proxy
	Distant map[string]string // by server: the same one, relayRoundTrip away
}

var relayChild = load.Child[relayTargets, relayAddresses]{Role: "relay", Listen: listenRelays}

func listenRelays(targets relayTargets) (relayAddresses, error) {
	addrs := relayAddresses{Distant: map[string]string{}}
	proxy, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return addrs, err
	}
	addrs.Proxy = proxy.Addr().String()
	go http.Serve(proxy, tunnelTo(targets.Proxied))

	for _, target := range targets.Distant {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return addrs, err
		}
		addrs.Distant[target] = listener.Addr().String()
		go func() {
			for {
				client, err := listener.Accept()
				if err != nil {
					return
				}
				go join(client, target, copyLate)
			}
		}()
	}
	return addrs, nil
}

// tunnelTo returns a CONNECT proxy that leads to target and nowhere else.
func tunnelTo(target string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodConnect || r.Host != target {
			http.Error(w, "only CONNECT "+target, http.StatusForbidden)
			return
		}
		client, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
		join(client, target, func(dst io.Writer, src io.Reader) { io.Copy(dst, src) })
	}
}

// join connects client to target until either closes.
func join(client net.Conn, target string, forward func(dst io.Writer, src io.Reader)) {
	defer client.Close()
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	go func() {
		forward(server, client)
		server.Close()
	}()
	forward(client, server)
}

// copyLate delivers what it reads half a round trip later. It goes on reading
// meanwhile, with room for more than any window, so it adds delay without
// limiting the rate.
func copyLate(dst io.Writer, src io.Reader) {
	const packetSize, maxPackets = 64 << 10, 16 << 10
	type packet struct {
		data []byte
		due  time.Time
	}
	inFlight, spare := make(chan packet, maxPackets), make(chan []byte, maxPackets+2)
	go func() {
		defer close(inFlight)
		for {
			var buffer []byte
			select {
			case buffer = <-spare:
			default:
				buffer = make([]byte, packetSize)
			}
			n, err := src.Read(buffer[:packetSize])
			inFlight <- packet{buffer[:n], time.Now().Add(relayRoundTrip / 2)}
			if err != nil {
				return
			}
		}
	}()
	for p := range inFlight {
		time.Sleep(time.Until(p.due))
		dst.Write(p.data) // if dst has closed, the other direction closes src
		spare <- p.data
	}
}
