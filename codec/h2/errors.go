package h2

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
)

var (
	errClosed         = fmt.Errorf("http2: client connection closed: %w", net.ErrClosed)
	errWriteTimeout   = &net.OpError{Op: "write", Net: "tcp", Err: os.ErrDeadlineExceeded}
	errNoStreamIDs    = errors.New("http2: connection has used all its stream IDs")
	errHeadOverLimit  = codec.RequestError{Err: errors.New("http2: request header list larger than the server's advertised limit")}
	errMalformedFrame = errors.New("malformed frame")
	errAfterEnd       = errors.New("frame after END_STREAM")
	errWindowOverrun  = errors.New("server overran the flow-control window")
	errWindowOverflow = errors.New("flow-control window over 2^31-1")
	errLongBody       = codec.Malformed("server replied with more than declared Content-Length")

	// A full connection is nobody's failure, so it must not use up the request's retries.
	errStreamLimit = codec.Refusal{Err: errors.New("http2: server allows no more streams"), Progress: codec.TurnedOver}
)

// A connError is a fault of the server that ends the connection.
type connError struct {
	code http2.ErrCode
	why  error
}

func (e connError) Error() string {
	return fmt.Sprintf("http2: %v: %v", http2.ConnectionError(e.code), e.why)
}

func (e connError) Unwrap() []error { return []error{http2.ConnectionError(e.code), e.why} }

func protocolError(why string) error { return connError{http2.ErrCodeProtocol, errors.New(why)} }

// http1Required makes an error match [codec.ErrHTTP1Required] and leaves its text alone.
type http1Required struct{ error }

func (e http1Required) Unwrap() []error { return []error{e.error, codec.ErrHTTP1Required} }

// withCode returns err in the form that the server's error code calls for.
func withCode(err error, code http2.ErrCode) error {
	if code == http2.ErrCodeHTTP11Required {
		return http1Required{err}
	}
	return err
}

// A goAway is what the server's GOAWAY frames have said.
type goAway struct {
	lastID uint32
	code   http2.ErrCode
	debug  string
}

func (g *goAway) String() string {
	return fmt.Sprintf("LastStreamID=%d, ErrCode=%v, debug=%q", g.lastID, g.code, g.debug)
}

// refusal returns the error for a request that the server will not process.
func (g *goAway) refusal() codec.Refusal {
	err := fmt.Errorf("http2: server sent GOAWAY before it processed the request; %v", g)
	refusal := codec.Refusal{Err: withCode(err, g.code), Progress: codec.Refused}
	switch {
	case g.code != http2.ErrCodeNo:
	case g.lastID > 0:
		refusal.Progress = codec.TurnedOver
	default:
		refusal.Progress = codec.Busy // it is probably restarting
	}
	return refusal
}

// closedError returns the error for a request that it took and did not finish.
func (g *goAway) closedError() error {
	return withCode(fmt.Errorf("%w; %v", codec.ErrGoAwayClosed, g), g.code)
}
