package http3

import (
	"bufio"
	"context"
	"io"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/quicvarint"

	"github.com/sluice/sluice/codec"
)

// exchangeSettings opens the client's control stream and reads the start of the server's.
func (c *conn) exchangeSettings() (err error) {
	c.controlOut, err = c.quic.OpenUniStream()
	if err != nil {
		return err
	}
	// It offers no QPACK table and no push, which is the default.
	settings := appendFrameHeader([]byte{streamControl}, frameSettings, 0)
	if _, err := c.controlOut.Write(settings); err != nil {
		return err
	}
	control := make(chan *quic.ReceiveStream, 1)
	c.running.Go(func() { c.acceptStreams(control) })
	select {
	case s := <-control:
		c.controlIn = bufio.NewReaderSize(s, 64)
		return c.readSettings()
	case <-c.quic.Context().Done():
		return context.Cause(c.quic.Context())
	}
}

// acceptStreams finds the control stream among those that the server opens.
func (c *conn) acceptStreams(control chan<- *quic.ReceiveStream) {
	for {
		s, err := c.quic.AcceptUniStream(context.Background())
		if err != nil {
			return
		}
		c.running.Go(func() {
			kind, err := quicvarint.Read(quicvarint.NewReader(s))
			switch {
			case err != nil:
			case kind == streamControl:
				select {
				case control <- s:
				default:
				}
			case kind != streamEncoder && kind != streamDecoder: // those must stay open, and have nothing to say
				s.CancelRead(codeUnknownStream)
			}
		})
	}
}

func (c *conn) readSettings() error {
	kind, length, err := readFrameHeader(c.controlIn)
	if err != nil {
		return codec.UnexpectedEOF(err)
	}
	if kind != frameSettings {
		return errMisplaced
	}
	rest := &io.LimitedReader{R: c.controlIn, N: length}
	numbers := quicvarint.NewReader(rest)
	c.headLimit = quicvarint.Max
	// Servers on older versions of quic-go, such as Caddy 2.6, take a request with no
	// Content-Length for an empty one, and proxy it without its body (quic-go issue
	// 4622). Any server that sends none of the settings below may be one of them.
	c.needsLength = true
	for rest.N > 0 {
		setting, err := quicvarint.Read(numbers)
		if err != nil {
			return codec.UnexpectedEOF(err)
		}
		value, err := quicvarint.Read(numbers)
		if err != nil {
			return codec.UnexpectedEOF(err)
		}
		switch setting {
		case settingMaxHead:
			c.headLimit = value
			c.needsLength = false
		case settingTableSize, settingBlockedStreams:
			c.needsLength = false
		}
	}
	return nil
}

// readControl follows the server's control stream, which ends only with the connection.
func (c *conn) readControl() {
	for {
		if err := c.readControlFrame(); err != nil {
			c.lost(codec.UnexpectedEOF(err))
			return
		}
	}
}

func (c *conn) readControlFrame() error {
	kind, length, err := readFrameHeader(c.controlIn)
	switch {
	case err != nil:
		return err
	case isExtension(kind):
		_, err := io.CopyN(io.Discard, c.controlIn, length)
		return err
	case kind != frameGoAway:
		return errMisplaced
	}
	rest := &io.LimitedReader{R: c.controlIn, N: length}
	id, err := quicvarint.Read(quicvarint.NewReader(rest))
	if err != nil {
		return err
	}
	if rest.N > 0 || id%4 != 0 {
		return codec.Malformed("bad GOAWAY")
	}
	c.retire(codec.ByServer, errGoAway)
	c.failUnanswered(errGoAway, func(s *stream) (codec.Progress, bool) {
		return codec.TurnedOver, uint64(s.quic.StreamID()) >= id
	})
	c.guardResponses()
	return nil
}
