package allocation

import (
	"bufio"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/sluice/sluice/codec"
)

// A Decoder undoes one content coding. The root package exports and documents it.
type Decoder struct {
	Encoding  string
	NewReader func(r io.Reader) (io.ReadCloser, error)
}

var inputBuffers = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, 16<<10) }}

// decodeIfEncoded puts a decoder in front of raw if resp has one of the given codings.
func decodeIfEncoded(resp *http.Response, raw *body, decoders []Decoder) {
	codings := resp.Header["Content-Encoding"]
	if len(codings) == 0 {
		return
	}
	decoder := findDecoder(decoders, codings[0])
	if decoder == nil {
		return
	}
	decoded := &decodedBody{raw: raw, decoder: decoder}
	// Further fields come from careless proxies and frameworks. One that names
	// no coding, such as "identity" or "UTF-8", is ignored as net/http does.
	for _, coding := range codings[1:] {
		other := findDecoder(decoders, coding)
		switch {
		case other == decoder && strings.EqualFold(decoder.Encoding, Gzip.Encoding):
			decoded.decoder = &gzipOnceOrTwice
		case other != nil && other != decoder:
			return // the caller gets the body as it came, with the fields that say so
		}
	}
	delete(resp.Header, "Content-Encoding")
	delete(resp.Header, "Content-Length")
	resp.Body = decoded
	resp.ContentLength = -1
	resp.Uncompressed = true
}

func findDecoder(decoders []Decoder, coding string) *Decoder {
	if strings.EqualFold(coding, "x-gzip") { // RFC 9110, section 8.4.1.3
		coding = Gzip.Encoding
	}
	for i := range decoders {
		if strings.EqualFold(coding, decoders[i].Encoding) {
			return &decoders[i]
		}
	}
	return nil
}

// A decodedBody holds its decoder only from the first read until the end.
type decodedBody struct {
	raw     *body
	decoder *Decoder

	mu     sync.Mutex // held for the whole of a read
	input  *bufio.Reader
	output io.ReadCloser
	err    error
}

func (d *decodedBody) Read(p []byte) (n int, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	a := d.raw.allocation.Load()
	if a == nil {
		d.end(codec.ErrBodyClosed)
	}
	if d.err != nil {
		return 0, d.err
	}
	if d.input == nil {
		err = d.start()
	}
	if err == nil {
		n, err = d.output.Read(p)
	}
	if err == io.EOF {
		err = d.checkEnd()
	}
	if err != nil {
		d.end(err)
	}
	if err != nil && err != io.EOF {
		a.fail(err, connectionFailed)
	}
	return n, err
}

// start returns io.EOF for an empty body, which servers label with a coding all the same.
func (d *decodedBody) start() error {
	d.input = inputBuffers.Get().(*bufio.Reader)
	d.input.Reset(d.raw)
	if _, err := d.input.Peek(1); err != nil {
		return err
	}
	output, err := d.decoder.NewReader(d.input)
	if err == nil {
		d.output = output
	} else if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return err
}

// checkEnd makes sure that the body ends where its coding does. That also
// releases the connection and brings the trailers.
func (d *decodedBody) checkEnd() error {
	if _, err := d.input.Peek(1); err != nil {
		return err
	}
	return codec.Malformed("data after the end of the " + d.decoder.Encoding + " body")
}

func (d *decodedBody) end(err error) {
	if d.output != nil {
		d.output.Close()
		d.output = nil
	}
	if d.input != nil {
		d.input.Reset(nil)
		inputBuffers.Put(d.input)
		d.input = nil
	}
	d.err = err
}

func (d *decodedBody) Close() error {
	err := d.raw.Close()
	if d.mu.TryLock() {
		defer d.mu.Unlock()
		d.end(codec.ErrBodyClosed)
	} else {
		go d.Read(nil) // which waits for the read in progress, and then finds raw closed
	}
	return err
}
