package codec

import (
	"io"
	"net/http"
	"os"
	"time"
)

// A Stream is one exchange. One goroutine may use its response side while
// another uses its upload side. It ends with Finish, Abort or Upgrade.
type Stream interface {
	ResponseReader
	Uploader

	// Finish ends an exchange whose response and upload have both ended.
	// The stream may be recycled, so nothing may use it afterwards.
	// What is still queued of the request is sent all the same.
	Finish() Outcome
	// Abort ends the exchange from any goroutine, and unblocks its calls. What
	// is still queued of the request is not sent. Response bytes that have
	// arrived stay readable. Only the first call has effect.
	Abort(cause error)
	// Progress reports how far the exchange got, once Abort has returned.
	Progress() Progress
	// Upgrade ends an exchange whose response is a 101, and returns the
	// connection. A protocol that cannot switch never returns such a head.
	Upgrade() io.ReadWriteCloser
}

// A ResponseReader is the response side of a [Stream].
type ResponseReader interface {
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
	// AwaitClose is for a response that has ended before its upload. It waits
	// until the server has closed the stream or the exchange is aborted. It may
	// also return once the upload is complete.
	AwaitClose()
}

// An Uploader is the upload side of a [Stream].
type Uploader interface {
	// WriteBody sends a piece of the body, which may be empty. The first
	// write of a request that is uploading sends its head too.
	WriteBody(p []byte) error
	// WriteLast sends the last piece, which may be empty, and the trailers.
	WriteLast(p []byte, trailer []Field) error
	// SendFile has the kernel send the next n bytes of f. If the stream cannot
	// do that, it reads nothing and returns [errors.ErrUnsupported].
	SendFile(f *os.File, n int64) (sent int64, err error)
	// Uptake returns a number that changes as the server takes in more of the
	// upload, even in the middle of a blocked write. Any goroutine may call it.
	Uptake() int64
}

// Rest is what is left of a response body after Skip.
type Rest uint8

const (
	RestAbandon Rest = iota // too much, or nothing to gain by reading it: abort the stream
	RestNone                // the body has ended
	RestSmall               // at most MaxDrain bytes, worth reading to keep the connection
	RestUnknown             // an unknown amount, which may be worth it
)

// An Outcome is what a finished exchange leaves of its connection.
type Outcome struct {
	// Retire is set if the connection can carry no further exchange.
	Retire CloseReason
	// Cause is the error behind Retire, if there is one.
	Cause error
	// IdleLimit, if not zero, is how long the server will keep it idle.
	IdleLimit time.Duration
}

// Progress is how far a failed request got. The zero value claims the least:
// a request that reports it is never sent again.
type Progress uint8

const (
	Reached    Progress = iota // the server has it, and may have answered, if only with a reset
	Unanswered                 // it was written, and nothing came back
	Unsent                     // no byte of it was written
	Refused                    // the server says that it did not process it
	Busy                       // the same, and it may take the request later
	TurnedOver                 // not processed, by a connection that closes gracefully after serving others
)

// MayHaveRun reports whether the server may have processed the request.
func (p Progress) MayHaveRun() bool { return p == Reached || p == Unanswered }

const (
	// MaxDrain is the most of an unwanted body that is read to keep a connection.
	MaxDrain = 256 << 10
	// MaxInformational is how many 1xx responses one request may get in a burst.
	MaxInformational = 1000
)
