package codec

import (
	"context"
	"errors"
	"fmt"
	"io"
)

// Other libraries match on the text of these errors to decide on retries and
// status codes, so their wording is interface.
var (
	ErrServerClosedIdle = errors.New("http: server closed idle connection")
	ErrConnectionLost   = errors.New("http2: client connection lost")
	ErrGoAwayClosed     = errors.New("http2: server sent GOAWAY and closed the connection")
	ErrFromPeer         = errors.New("received from peer") // the Cause of a stream error
	ErrMalformed        = errors.New("malformed HTTP response")
	ErrScheme           = errors.New("unsupported protocol scheme")
	ErrInvalidHeader    = errors.New("net/http: invalid header")
	ErrInvalidTrailer   = errors.New("net/http: invalid trailer")
	ErrCanceled         = errors.New("net/http: request canceled")
	ErrBodyClosed       = errors.New("http: read on closed response body")

	ErrHandshakeTimeout error = &TimeoutError{"net/http: TLS handshake timeout"}
	ErrHeaderTimeout    error = &TimeoutError{"net/http: timeout awaiting response headers"}
	ErrBodyIdleTimeout  error = &TimeoutError{"sluice: body made no progress within BodyIdleTimeout: i/o timeout"}
)

// Errors that no other library knows.
var (
	// ErrHTTP1Required is matched by the errors of a server that wants the request over HTTP/1.1.
	ErrHTTP1Required = errors.New("sluice: server requires HTTP/1.1")

	ErrStrayBytes     = errors.New("sluice: server sent bytes that answer no request")
	ErrTooManyInterim = fmt.Errorf("sluice: too many 1xx responses (over %d at once)", MaxInformational)
)

// A Refusal is an error of Open: the connection did not take the request, but another may.
type Refusal struct {
	Err      error
	Progress Progress // Refused, Busy or TurnedOver
}

func (e Refusal) Error() string { return e.Err.Error() }
func (e Refusal) Unwrap() error { return e.Err }

// A RequestError is an error of Open that any other connection would give too.
type RequestError struct{ Err error }

func (e RequestError) Error() string { return e.Err.Error() }
func (e RequestError) Unwrap() error { return e.Err }

// A TimeoutError is a net.Error that matches context.DeadlineExceeded.
type TimeoutError struct{ Text string }

func (e *TimeoutError) Error() string      { return e.Text }
func (*TimeoutError) Timeout() bool        { return true }
func (*TimeoutError) Temporary() bool      { return true }
func (*TimeoutError) Is(target error) bool { return target == context.DeadlineExceeded }

// HeadTooLarge is the error for a head or trailer over the given limit.
type HeadTooLarge int

func (limit HeadTooLarge) Error() string {
	return fmt.Sprintf("sluice: server response headers exceeded %d bytes (MaxResponseHeaderBytes)", int(limit))
}

// Malformed returns an error for a response that breaks the protocol.
func Malformed(why string) error { return fmt.Errorf("%w: %s", ErrMalformed, why) }

// NotHTTP returns the error for an answer in another protocol. RPC libraries
// match its whole text, to suggest unencrypted HTTP/2.
func NotHTTP(start string) error {
	err := fmt.Errorf("net/http: HTTP/1.x transport connection broken: %w %s", ErrMalformed, Excerpt(start))
	// An HTTP/2 server starts with a SETTINGS frame: a short length, type 4, no flags and stream 0.
	if len(start) >= 9 && start[:2] == "\x00\x00" && start[3:9] == "\x04\x00\x00\x00\x00\x00" {
		return fmt.Errorf("%w: the server spoke HTTP/2; a connection from DialTLSContext needs the method "+
			"ConnectionState() tls.ConnectionState, and clear text needs Protocols to choose UnencryptedHTTP2", err)
	}
	return err
}

// Excerpt quotes the start of text that a server sent.
func Excerpt(text string) string { return fmt.Sprintf("%q", text[:min(len(text), 40)]) }

// BodyLengthError reports a request body that disagrees with its declared length.
func BodyLengthError(declared, actual int64) error {
	return fmt.Errorf("http: ContentLength=%d with Body length %d", declared, actual)
}

// UnexpectedEOF keeps an io.EOF from looking like a clean end where there can be none.
func UnexpectedEOF(err error) error {
	if err == io.EOF {
		return io.ErrUnexpectedEOF
	}
	return err
}
