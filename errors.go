package sluice

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strings"
	"time"
	"unicode"

	"github.com/sluice/sluice/allocation"
	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
)

var (
	// ErrClosed is the error of requests that [Transport.Close] or
	// [Transport.Shutdown] refused or aborted. Test for it with [errors.Is].
	ErrClosed = pool.ErrClosed
	// ErrQueueFull is the error of a request beyond [Transport.MaxQueuedPerHost].
	ErrQueueFull = pool.ErrQueueFull
)

// A ProxyError is a proxy's refusal of CONNECT. Find it with [errors.As], as a
// *ProxyError. Its text shows nothing of the header. Its fields are
//
//	StatusCode int
//	Header     http.Header
type ProxyError = route.ProxyError

// Unsent reports whether err, from [Transport.RoundTrip] or an [http.Client]
// that uses it, proves that no server processed the request. If so, any request
// is safe to send again. False means only that there is no proof.
func Unsent(err error) bool {
	if marked, ok := errors.AsType[markedError](err); ok {
		return marked.Unsent()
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

// A markedError knows the answer to Unsent.
type markedError interface {
	error
	Unsent() bool
}

// mark makes Unsent tell the truth about err, wrapping it only where it must.
func mark(ctx context.Context, err error, unsent bool) error {
	if Unsent(err) == unsent || unsent && comparedByCallers(ctx, err) {
		return err
	}
	// Callers assert these types, so the mark goes inside a copy.
	switch e := err.(type) {
	case *net.OpError:
		marked := *e
		marked.Err = &allocation.MarkedError{Err: e.Err, MayHaveRun: !unsent}
		return &marked
	case *tls.CertificateVerificationError:
		marked := *e
		marked.Err = &allocation.MarkedError{Err: e.Err, MayHaveRun: !unsent}
		return &marked
	case tls.RecordHeaderError:
		e.Conn = nil
		return e
	}
	return &allocation.MarkedError{Err: err, MayHaveRun: !unsent}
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

// A Phase is a string that names the part of a request's life in which it failed.
type Phase = codec.Phase

// The phases, in order.
const (
	PhaseQueue   Phase = "queue"   // being checked, or waiting for a connection to come free or for a retry
	PhaseDNS     Phase = "dns"     // looking the host, or its proxy, up
	PhaseConnect Phase = "connect" // opening the socket, or in the caller's dial function
	PhaseProxy   Phase = "proxy"   // asking a proxy for a tunnel, or signing in to one
	PhaseTLS     Phase = "tls"     // in a handshake
	PhaseWrite   Phase = "write"   // sending the request
	PhaseWait    Phase = "wait"    // waiting for the response's head
	PhaseBody    Phase = "body"    // reading the response's body
)

// An Error says where a request failed. With [Transport.DetailedErrors], every
// error from RoundTrip and from reading a response's body is one.
type Error struct {
	Phase      Phase
	Host       string        // "scheme://host:port" of the request's URL
	RemoteAddr net.Addr      // the server's or the proxy's; nil if no IP was chosen
	Protocol   string        // as in Response.Proto; empty if there was no connection
	Reused     bool          // the connection had carried another request
	Attempts   int           // zero for a request that was refused as it stood
	Elapsed    time.Duration // since RoundTrip was called
	Err        error         // the cause

	unsent bool
}

// Error returns one line, which ends with the cause's text.
func (e *Error) Error() string {
	var facts []string
	if e.RemoteAddr != nil {
		facts = append(facts, e.RemoteAddr.String())
	}
	if e.Protocol != "" && e.Reused {
		facts = append(facts, e.Protocol, "reused connection")
	} else if e.Protocol != "" {
		facts = append(facts, e.Protocol, "new connection")
	}
	facts = append(facts, fmt.Sprintf("attempt %d", e.Attempts), fmt.Sprintf("after %v", e.Elapsed.Round(time.Millisecond)))
	line := fmt.Sprintf("sluice: %s phase of %s (%s): %v", e.Phase, e.Host, strings.Join(facts, ", "), e.Err)
	return strings.Join(strings.FieldsFunc(line, unicode.IsControl), " ")
}

// Unsent is the same as calling [Unsent] with e, and is exact.
func (e *Error) Unsent() bool { return e.unsent }

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// Timeout reports whether the cause is a timeout, as [net.Error] does.
func (e *Error) Timeout() bool { return (&allocation.MarkedError{Err: e.Err}).Timeout() }

// Temporary completes [net.Error].
func (e *Error) Temporary() bool { return (&allocation.MarkedError{Err: e.Err}).Temporary() }

// A describer makes the errors of one request under DetailedErrors.
type describer struct {
	settings *settings
	origin   url.URL // only the scheme and host, since the caller may reuse the request
	began    time.Time
	place    allocation.Place
	unsent   bool
}

func (d *describer) describe(cause error) error {
	target, _ := d.settings.dialer.Target(&d.origin, nil, false) // only a proxy can make it fail
	return &Error{
		Phase: d.place.Phase, Host: target.Address.String(), RemoteAddr: d.place.Peer,
		Protocol: d.place.Protocol, Reused: d.place.Reused, Attempts: d.place.Attempts,
		Elapsed: time.Since(d.began), Err: cause, unsent: d.unsent,
	}
}

type describedBody struct {
	io.ReadCloser
	describer describer
}

func (b *describedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && err != io.EOF {
		err = b.describer.describe(err)
	}
	return n, err
}
