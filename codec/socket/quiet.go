package socket

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"os"
	"time"

	"github.com/sluice/sluice/codec"
)

var errRenegotiation = errors.New("sluice: server asked to renegotiate TLS on an idle connection")

// CheckQuiet returns nil if an idle wire is quiet, and otherwise an error that
// says why not. It does not block. It reads through TLS, which may hold
// bytes of its own and which swallows session tickets and key updates.
func (w *Wire) CheckQuiet() error { return w.checkQuiet(takeArrived) }

func (w *Wire) checkQuiet(mode readMode) error {
	w.Socket.mode.Store(mode)
	defer w.Socket.mode.Store(waitForBytes)
	n, err := w.Conn.Read(w.early[:])
	if n > 0 || err == nil {
		return codec.ErrStrayBytes
	}
	if err == io.EOF {
		return codec.ErrServerClosedIdle
	}
	if err != errQuiet {
		return err
	}
	// A handshake cannot be resumed once a read has declined to wait.
	if top, ok := w.Conn.(*tls.Conn); ok && top.Handshake() != nil {
		return errRenegotiation
	}
	return nil
}

// A Sender writes a request.
type Sender interface {
	// Send may write to the wire, but not read or close it. It reports whether an answer can come.
	Send() bool
}

// SendIfQuiet calls sender if CheckQuiet would return nil, and may then wait
// for the answer to arrive. No lock of TLS is held during the call.
//
// On a bare socket the check is free, because it takes the place of the read
// that would otherwise be tried, in vain, before waiting for the answer.
func (w *Wire) SendIfQuiet(sender Sender) error {
	if w.Socket.bare != nil {
		if w.Layered() {
			if err := w.checkQuiet(takeNothing); err != nil {
				return err
			}
		}
		if w.awaitSocket(sender) {
			return nil
		}
	}
	err := w.CheckQuiet()
	if err == nil {
		sender.Send()
	}
	return err
}

// Settle gives a read that Watch has only just started the time to report
// bytes that arrived before it.
func (c *Conn) Settle() {
	if c.watched != nil {
		c.watched.settle()
	}
}

// ReadContext is Read, but returns ctx's error if ctx ends first. The wire stays usable.
func (w *Wire) ReadContext(ctx context.Context, p []byte) (int, error) {
	if watched := w.Socket.watched; watched != nil {
		watched.giveUp = ctx.Done()
		defer func() { watched.giveUp = nil }()
	} else {
		defer w.expireReadsOn(ctx)()
	}
	n, err := w.Read(p)
	if ctx.Err() != nil && (err == errQuiet || errors.Is(err, os.ErrDeadlineExceeded)) {
		err = ctx.Err()
	}
	return n, err
}

// expireReadsOn makes reads fail from the end of ctx until undo is called.
func (w *Wire) expireReadsOn(ctx context.Context) (undo func()) {
	expired := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		w.Socket.SetReadDeadline(longAgo)
		close(expired)
	})
	return func() {
		if !stop() {
			<-expired
			w.Socket.SetReadDeadline(time.Time{})
		}
	}
}

var longAgo = time.Unix(1, 0)
