// Package codec defines what the HTTP/1 and HTTP/2 codecs have in common:
// their interfaces, the checked form of a request, header rules and errors.
//
// It is part of sluice's implementation and may change in any release.
package codec

import (
	"net/http"
	"time"
)

// A Conn speaks one protocol on one connection.
type Conn interface {
	// Open starts an exchange, and keeps no reference to req. If the request
	// has a body that Open did not take from req.Payload, uploading is true
	// and the caller must write it. After an error nothing has been sent.
	Open(req *Request) (s Stream, uploading bool, err error)
	// Alive reports, without blocking, whether the connection may still be usable.
	Alive() bool
	// Close closes the connection and fails its streams.
	Close()
}

// A Stream is one exchange. One goroutine may use its response side while
// another uses its upload side; Abort may come from any.
type Stream interface {
	// ReadHead fills resp, except for its Body, from the next head, which may
	// be informational. It refuses one larger than limit and returns its size.
	ReadHead(resp *http.Response, limit int) (size int, err error)
	// Empty reports whether the final head ended the response.
	Empty() bool
	// Read reads the body. It returns io.EOF with the last bytes if it can.
	Read(p []byte) (int, error)
	// Next returns the next piece of the body, valid until the following
	// call, or an error.
	Next() ([]byte, error)
	// Skip discards what has arrived of the body, without blocking.
	Skip() Rest
	// Trailer returns the trailers, if any, after io.EOF.
	Trailer() http.Header

	// WriteBody sends a piece of the body, which may be empty. The first
	// write of a request that is uploading sends its head too.
	WriteBody(p []byte) error
	// WriteLast sends the last piece, which may be empty, and the trailers.
	WriteLast(p []byte, trailer []Field) error

	// Finish ends an exchange whose response and upload have both ended.
	// The stream is recycled, so nothing may use it afterwards.
	Finish() Outcome
	// Abort ends the exchange in place of Finish and unblocks its calls.
	// Response bytes that have arrived stay readable.
	Abort(cause error)
	// Progress reports how far an aborted exchange got.
	Progress() Progress
}

// Rest is what is left of a response body after Skip.
type Rest uint8

const (
	RestNone    Rest = iota // the body has ended
	RestSmall               // at most MaxDrain bytes, worth reading to keep the connection
	RestUnknown             // an unknown amount, which may be worth it
	RestAbandon             // abort the stream
)

// MaxDrain is the most of an unwanted body that is read to keep a connection.
const MaxDrain = 256 << 10

// An Outcome is what a finished exchange leaves of its connection.
type Outcome struct {
	Closing   bool          // one side said that this was the last exchange
	Broken    bool          // stray bytes or an I/O error followed the response
	IdleLimit time.Duration // if not zero, how long the server will keep it
}

// Progress is how far a failed request got.
type Progress uint8

const (
	Unsent     Progress = iota // no byte of it was written
	Refused                    // the server says that it did not process it
	TurnedOver                 // the same, from a connection that closes gracefully after serving others
	Unanswered                 // the connection was lost with no response
	Answered                   // the server answered, if only with a reset
)

// MaxFields returns how many fields a head of at most limit bytes may have.
func MaxFields(limit int) int { return max(limit/128, 1024) }

// MaxInformational is how many 1xx responses one request may get.
const MaxInformational = 1000
