package load

import (
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"strconv"
	"strings"
)

// A Protocol is one of the ways in which the servers can be reached.
type Protocol string

// The protocols. The server decides: its HTTPS port does not offer HTTP/2.
const (
	HTTP1 Protocol = "HTTP/1.1"
	HTTPS Protocol = "HTTPS"
	HTTP2 Protocol = "HTTP/2"
)

// Protocols lists every Protocol.
var Protocols = []Protocol{HTTP1, HTTPS, HTTP2}

// Origin returns the URL, with no path, of a server for p at addr.
func (p Protocol) Origin(addr string) string {
	if p == HTTP1 {
		return "http://" + addr
	}
	return "https://" + addr
}

// Addresses holds a server's host and port for each protocol.
type Addresses map[Protocol]string

// Server is a net/http server on loopback. It answers any path that starts
// with PayloadPath, and requires a request's body to be the payload.
var Server = Child[Certificate, Addresses]{Role: "server", Listen: listen}

const payloadPrefix = "/payload/"

// PayloadPath returns the start of the paths that are answered with the first
// size bytes of the payload.
func PayloadPath(size int) string { return payloadPrefix + strconv.Itoa(size) + "/" }

// ReplyHeader is what the servers add to each response, as an API would.
var ReplyHeader = http.Header{
	"Cache-Control": {"private, max-age=0"},
	"Vary":          {"Accept-Encoding, Authorization"},
}

func listen(c Certificate) (Addresses, error) {
	pair, err := tls.X509KeyPair(c.Cert, c.Key)
	if err != nil {
		return nil, err
	}
	addrs := Addresses{}
	for _, protocol := range Protocols {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		addrs[protocol] = listener.Addr().String()
		server := &http.Server{
			Handler:   http.HandlerFunc(servePayload),
			TLSConfig: &tls.Config{Certificates: []tls.Certificate{pair}},
			Protocols: new(http.Protocols),
			ErrorLog:  log.New(io.Discard, "", 0), // clients abandon spare handshakes when they close
		}
		server.Protocols.SetHTTP1(protocol != HTTP2)
		server.Protocols.SetHTTP2(protocol == HTTP2)
		if protocol == HTTP1 {
			go server.Serve(listener)
		} else {
			go server.ServeTLS(listener, "", "")
		}
	}
	return addrs, nil
}

var jsonType = []string{"application/json"}

func servePayload(w http.ResponseWriter, r *http.Request) {
	length, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, payloadPrefix), "/")
	size, err := strconv.Atoi(length)
	if err != nil {
		http.NotFound(w, r)
		return
	}
	if r.ContentLength != 0 {
		buffer := make([]byte, min(uint64(r.ContentLength), 256<<10)) // -1, unknown, gets the most
		if _, err := io.CopyBuffer(new(Checker), r.Body, buffer); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
	}
	header := w.Header()
	for name, values := range ReplyHeader {
		header[name] = values
	}
	header["Content-Type"], header["Content-Length"], header[IDHeader] = jsonType, []string{length}, r.Header[IDHeader]
	WritePayload(w, size)
}
