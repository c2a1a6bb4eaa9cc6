package allocation

import (
	"errors"
	"net"
)

// A MarkedError says whether a request was left unprocessed, where the error
// alone would not, or would mislead. It adds nothing to the text.
type MarkedError struct {
	Err        error
	MayHaveRun bool
}

func (e *MarkedError) Error() string { return e.Err.Error() }
func (e *MarkedError) Unwrap() error { return e.Err }

// Unsent reports whether the request was left unprocessed.
func (e *MarkedError) Unsent() bool { return !e.MayHaveRun }

// Timeout lets url.Error, which does not unwrap, see through the mark.
func (e *MarkedError) Timeout() bool {
	t, ok := errors.AsType[net.Error](e.Err)
	return ok && t.Timeout()
}

// Temporary does the same.
func (e *MarkedError) Temporary() bool {
	t, ok := e.Err.(interface{ Temporary() bool })
	return ok && t.Temporary()
}
