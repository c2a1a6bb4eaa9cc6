package http3

import (
	"context"
	"errors"
	"sync"

	"github.com/quic-go/quic-go"
)

// firstStreamLimit is the least that a server should allow (RFC 9114, section 6.1).
const firstStreamLimit = 100

// credit turns QUIC's allowance of streams into the limit that the pool wants.
//
// quic-go tells only whether one more stream can be opened. So the limit is a
// guess, which grows while streams open and is zero while none does. Requests
// beyond it use TCP, and none waits for the server to allow more.
type credit struct {
	mu     sync.Mutex // held while the owner is told, so that it hears the changes in order
	limit  int
	spare  *quic.Stream // the one that showed that there is credit again
	closed bool
}

func (c *conn) announceLocked(limit int) {
	c.credit.limit = limit
	c.owner.SetStreamLimit(limit, 0)
}

// openStream gives s a QUIC stream and registers it, without waiting for credit.
func (c *conn) openStream(s *stream) (err error) {
	c.credit.mu.Lock()
	defer c.credit.mu.Unlock()
	switch {
	case c.credit.closed:
		return errClosed
	case c.credit.limit == 0:
		return errNoCredit
	case c.credit.spare != nil:
		s.quic = c.credit.spare
		c.credit.spare = nil
	default:
		s.quic, err = c.quic.OpenStream()
	}
	if _, exhausted := errors.AsType[*quic.StreamLimitReachedError](err); exhausted {
		c.announceLocked(0)
		c.running.Go(c.awaitCredit)
		return errNoCredit
	}
	if err != nil {
		return c.lost(err)
	}
	s.source.quic = s.quic
	held, err := c.add(s)
	if err != nil {
		s.cancel()
		<-c.retired
	} else if held >= c.credit.limit {
		c.announceLocked(roomAbove(held))
	}
	return err
}

func roomAbove(held int) int { return held + held/4 + 1 }

func (c *conn) awaitCredit() {
	s, err := c.quic.OpenStreamSync(context.Background())
	if err != nil {
		return // readControl reports it
	}
	c.credit.mu.Lock()
	defer c.credit.mu.Unlock()
	c.credit.spare = s
	c.announceLocked(roomAbove(c.held()))
}
