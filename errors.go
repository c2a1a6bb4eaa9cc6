package sluice

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"

	"github.com/sluice/sluice/allocation"
	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
)

var (
	// ErrClosed is the error of requests that [Transport.Close] or
	// [Transport.Shutdown] refused or aborted. Test for it with [errors.Is].
	ErrClosed = pool.ErrClosed
	// ErrQueueFull is the error of a request beyond [Transport.MaxQueuedPerHost].
	ErrQueueFull = pool.ErrQueueFull
)

// Unsent reports whether err, from [Transport.RoundTrip] or an [http.Client]
// that uses it, proves that no server processed the request. If so, any request
// is safe to send again. False means only that there is no proof.
func Unsent(err error) bool {
	if marked, ok := errors.AsType[*allocation.MarkedError](err); ok {
		return marked.Unsent
	}
	for ; err != nil; err = errors.Unwrap(err) {
		switch e := err.(type) {
		case *net.OpError:
			return e.Op == "dial" || e.Op == "proxyconnect" || e.Op == "socks connect"
		case *net.DNSError, *tls.CertificateVerificationError:
			return true
		case tls.RecordHeaderError:
			return e.Conn != nil // which is set only for a handshake's first record
		}
		if err == ErrClosed || err == ErrQueueFull || err == codec.ErrHandshakeTimeout {
			return true
		}
	}
	return false
}

// mark makes Unsent tell the truth about err, wrapping it only where it must.
func mark(req *http.Request, err error, mayHaveRun bool) error {
	// After a redirect, the request that the caller made has been processed.
	unsent := !mayHaveRun && req.Response == nil
	if Unsent(err) == unsent || unsent && comparedByCallers(req.Context(), err) {
		return err
	}
	// Callers assert these types, so the mark goes inside a copy.
	switch e := err.(type) {
	case *net.OpError:
		marked := *e
		marked.Err = &allocation.MarkedError{Err: e.Err, Unsent: unsent}
		return &marked
	case *tls.CertificateVerificationError:
		marked := *e
		marked.Err = &allocation.MarkedError{Err: e.Err, Unsent: unsent}
		return &marked
	case tls.RecordHeaderError:
		e.Conn = nil
		return e
	}
	return &allocation.MarkedError{Err: err, Unsent: unsent}
}

// comparedByCallers reports whether programs test err with == or a type assertion.
func comparedByCallers(ctx context.Context, err error) bool {
	switch err.(type) {
	case *net.OpError, tls.RecordHeaderError:
		return true
	}
	cause := context.Cause(ctx)
	return err == io.EOF || err == io.ErrUnexpectedEOF || err == context.Canceled || err == context.DeadlineExceeded ||
		cause != nil && errors.Is(err, cause)
}

// withoutURL keeps a URL's password and query out of a parse error.
func withoutURL(err error) error {
	if e, ok := errors.AsType[*url.Error](err); ok {
		return errors.New("sluice: invalid URL: " + e.Err.Error())
	}
	return err
}
