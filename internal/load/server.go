package load

import (
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"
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

// The queries that change how Server behaves.
const (
	SlowQuery  = "?slow"  // it takes the request's body slowly
	QuietQuery = "?quiet" // it sends the payload, but never ends the response
)

// A slowReader yields at most 16 KiB every 10 ms.
type slowReader struct{ io.Reader }

func (r slowReader) Read(p []byte) (int, error) {
	time.Sleep(10 * time.Millisecond)
	return r.Reader.Read(p[:min(len(p), 16<<10)])
}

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
		var body io.Reader = r.Body
		if strings.HasSuffix(r.RequestURI, SlowQuery) {
			body = slowReader{body}
		}
		buffer := make([]byte, min(uint64(r.ContentLength), 256<<10)) // -1, unknown, gets the most
		if _, err := io.CopyBuffer(new(Checker), body, buffer); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
	}
	header := w.Header()
	for name, values := range ReplyHeader {
		header[name] = values
	}
	header["Content-Type"] = jsonType
	header[IDHeader] = r.Header[IDHeader]
	if strings.HasSuffix(r.RequestURI, QuietQuery) {
		WritePayload(w, size)
		http.NewResponseController(w).Flush()
		<-r.Context().Done()
		return
	}
	header["Content-Length"] = []string{length}
	WritePayload(w, size)
}
