package testkit

import (
	"compress/gzip"
	"io"
	"net/http"
)

// StallByPath never finishes a request, except for the path "/".
func StallByPath(stop <-chan struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/":
			ReplyOK(w, r)
			return
		case "/gzip":
			w.Header().Set("Content-Encoding", "gzip")
			WriteNow(w, GzipOf(Noise(1000))[:500])
		case "/body":
			http.NewResponseController(w).EnableFullDuplex()
			WriteNow(w, "start")
		}
		<-stop
	}
}

// ServeUnfinished sends the start of a response, and the rest once more is closed.
func ServeUnfinished(more <-chan struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var body io.Writer = w
		if r.URL.Query().Has("trailer") {
			w.Header().Set("Trailer", "Checksum")
		}
		if r.URL.Query().Has("gzip") {
			w.Header().Set("Content-Encoding", "gzip")
			zipper := gzip.NewWriter(w)
			defer zipper.Close()
			body = zipper
		}
		io.WriteString(body, "start")
		if zipper, ok := body.(*gzip.Writer); ok {
			zipper.Flush()
		}
		w.(http.Flusher).Flush()
		if !r.URL.Query().Has("whole") {
			select {
			case <-more:
			case <-r.Context().Done():
			}
		}
		io.WriteString(body, " and end")
	}
}

func ReplyOK(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, "ok") }

func ReplyProto(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.Proto) }

func ReplyHost(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.Host) }

// ReplyPeer answers with the client's address, which identifies the connection.
func ReplyPeer(w http.ResponseWriter, r *http.Request) { io.WriteString(w, r.RemoteAddr) }

// ReplyDigest answers with the DigestOf the request's body.
func ReplyDigest(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	io.WriteString(w, DigestOf(string(body)))
}

// ReplyThenStall sends the head and "start", and waits for the client to leave.
func ReplyThenStall(w http.ResponseWriter, r *http.Request) {
	WriteNow(w, "start")
	<-r.Context().Done()
}

func WriteNow(w http.ResponseWriter, text string) {
	io.WriteString(w, text)
	http.NewResponseController(w).Flush()
}

func EchoAsItComes(w http.ResponseWriter, r *http.Request) {
	http.NewResponseController(w).EnableFullDuplex()
	WriteNow(w, "")
	buf := make([]byte, 32<<10)
	for {
		n, err := r.Body.Read(buf)
		WriteNow(w, string(buf[:n]))
		if err != nil {
			return
		}
	}
}
