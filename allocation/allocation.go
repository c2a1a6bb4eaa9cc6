package allocation

import (
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
)

// A StreamAllocation is one attempt at a call. It holds a connection from Run
// until release or fail, whichever comes first, and is never reused.
type StreamAllocation struct {
	call     *Call
	conn     *pool.Conn
	grant    pool.Grant
	info     *codec.Info
	evidence pool.Evidence
	stream   codec.Stream
	upload   *upload // nil if the request went out whole

	closeAfter   bool // the request asked for the connection to close
	askedCodings bool // the transport added Accept-Encoding
	// What becomes of an upload that outlasts the response.
	uploadOutlives, uploadUnwanted bool

	// The call's lock guards the rest.
	delivered   bool // the caller has the response, so the call ends with the allocation
	released    bool
	cause       error // why it failed
	headerDue   time.Time
	headerTimer *time.Timer
}

// A Report says how an attempt went, for the decision on a retry.
type Report struct {
	Err            error // nil if there is a response
	Progress       codec.Progress
	Final          bool // no connection is to blame: a cancel, a timeout, a failed dial, a bad request
	Pooled         bool // the connection had been used or idle
	HasAlternative bool // its host has another IP
	IdleTimeout    bool // the response is a 408 that closes an HTTP/1 connection
	Misdirected    bool // the response is a 421 on a coalesced connection
}

// Allocate returns the allocation for the call's next attempt.
func (c *Call) Allocate(target *route.Target) *StreamAllocation {
	if c.first.call == nil {
		c.first.call = c
		return &c.first
	}
	c.engine.Pool.CountRetry(target.Address)
	return &StreamAllocation{call: c}
}

// Run sends the request and reads the final head into resp. After a report
// with no error, the caller must call Deliver or Discard.
func (a *StreamAllocation) Run(head *codec.Request, target *route.Target, resp *Response, now time.Time) Report {
	grant, err := a.acquire(target, now)
	if err != nil {
		return Report{Err: err, Final: true, Progress: codec.Unsent}
	}
	a.conn, a.grant, a.info = grant.Conn, grant, grant.Conn.Codec.Info()
	report := Report{Pooled: grant.Reused || grant.WasIdle, HasAlternative: grant.HasAlternative}
	head.Pooled = report.Pooled
	if report.Err = a.open(head); report.Err != nil {
		return a.failedToOpen(report)
	}
	if report.Err = a.readFinalHead(&resp.Response); report.Err != nil {
		return a.failedInFlight(report)
	}
	resp.TLS, report.Progress = a.info.TLS, codec.Reached
	switch resp.StatusCode {
	case http.StatusRequestTimeout:
		report.IdleTimeout = resp.Close && a.failure() == nil // or the close was our own
	case http.StatusMisdirectedRequest:
		if report.Misdirected = grant.Borrowed; report.Misdirected {
			a.call.mu.Lock()
			a.evidence = pool.Misdirected
			a.call.mu.Unlock()
		}
	}
	return report
}

// acquire gets a connection and tells the trace.
func (a *StreamAllocation) acquire(target *route.Target, now time.Time) (pool.Grant, error) {
	c := a.call
	if c.trace == nil {
		return c.awaitGrant(target, now)
	}
	if c.trace.GetConn != nil {
		c.trace.GetConn(net.JoinHostPort(c.engine.config.Dialer.FirstHop(target)))
	}
	for {
		grant, err := c.awaitGrant(target, time.Now())
		if err != nil {
			return grant, err
		}
		// The codec would find a dead connection too, but only after the trace had seen it.
		if grant.WasIdle && !grant.Conn.Codec.Alive() {
			c.engine.Pool.Release(grant, pool.Result{Outcome: codec.Outcome{Retire: codec.ByServer}})
			continue
		}
		if c.trace.GotConn != nil {
			c.trace.GotConn(httptrace.GotConnInfo{Conn: grant.Conn.Codec.Info().NetConn, Reused: grant.Reused, WasIdle: grant.WasIdle, IdleTime: grant.IdleFor})
		}
		return grant, nil
	}
}

func (c *Call) awaitGrant(target *route.Target, now time.Time) (pool.Grant, error) {
	grant, err := c.engine.Pool.Acquire((*callContext)(c), target, now)
	// A request that was cancelled in the queue must not be sent.
	c.abortIfCancelled()
	if cause := c.abortCause(); cause != nil {
		if err == nil {
			c.engine.Pool.Release(grant, pool.Result{})
		}
		return grant, cause
	}
	return grant, err
}

type callContext Call

func (c *callContext) Deadline() (time.Time, bool) { return time.Time{}, false }
func (c *callContext) Done() <-chan struct{}       { return (*Call)(c).whenAborted() }
func (c *callContext) Value(key any) any           { return c.ctx.Value(key) }
func (c *callContext) Err() error                  { return (*Call)(c).abortCause() }

// open opens the stream and starts the upload, if there is one.
func (a *StreamAllocation) open(head *codec.Request) error {
	c, multiplexed := a.call, a.info.Multiplexed
	if head.Length < 0 && !multiplexed && !head.Chunked {
		c.dropEmptyBody(head)
	}
	if a.closeAfter, a.askedCodings = head.Close, head.AcceptEncoding != ""; head.Close && multiplexed {
		a.conn.Retire(codec.ByClient)
	}
	// On HTTP/1, net/http tells the trace of the wait even if it takes no time.
	awaitsContinue := head.ExpectContinue && head.HasBody && (c.engine.config.ContinueTimeout > 0 || !multiplexed)
	if head.Payload = c.payload; awaitsContinue {
		head.Payload = nil
	}
	stream, uploading, err := a.conn.Codec.Open(c.ctx, head)
	if err != nil {
		return err
	}
	if a.stream = stream; uploading {
		a.upload = newUpload(a, head, awaitsContinue)
		a.upload.finishing.Store(!head.HasBody) // a head too long for one write
	}
	if c.trace != nil {
		if c.trace.WroteHeaders != nil {
			c.trace.WroteHeaders()
		}
		if !uploading && c.trace.WroteRequest != nil {
			c.trace.WroteRequest(httptrace.WroteRequestInfo{})
		}
	}

	c.mu.Lock()
	c.current = a
	cause := c.cause
	if !uploading {
		a.startHeaderTimerLocked()
	} else if c.source != nil {
		c.source.inUse = true
	}
	c.mu.Unlock()
	if cause != nil {
		a.fail(cause, codec.Aborted)
	}
	if uploading {
		go a.upload.run()
	}
	return nil
}

// readFinalHead passes 1xx responses to the upload and the trace, and returns the next.
func (a *StreamAllocation) readFinalHead(resp *http.Response) error {
	trace, limit := a.call.trace, a.call.engine.config.MaxHeadBytes
	for count := 1; ; count++ {
		size, err := a.stream.ReadHead(resp, limit)
		if err != nil {
			return err
		}
		if !codec.Informational(resp.StatusCode) {
			break
		}
		if count > codec.MaxInformational {
			return codec.ErrTooManyInterim
		}
		if resp.StatusCode == http.StatusContinue {
			if trace != nil && trace.Got100Continue != nil {
				trace.Got100Continue()
			}
			a.upload.proceed(true)
		}
		if trace == nil || trace.Got1xxResponse == nil {
			limit -= size
		} else if err := trace.Got1xxResponse(resp.StatusCode, textproto.MIMEHeader(resp.Header)); err != nil {
			return err
		}
	}
	if a.upload != nil {
		// An HTTP/1 connection that stays open is owed the body that the head announced.
		succeeded := resp.StatusCode < 300
		closing := a.info.Multiplexed || resp.Close || a.closeAfter
		a.call.mu.Lock()
		a.uploadOutlives, a.uploadUnwanted = succeeded && a.info.Multiplexed, !succeeded && closing
		a.call.mu.Unlock()
		a.upload.proceed(a.uploadOutlives || !closing)
	}
	return nil
}

func (a *StreamAllocation) failedToOpen(report Report) Report {
	_, report.Final = errors.AsType[codec.RequestError](report.Err)
	report.Progress = codec.Unsent
	if refusal, ok := errors.AsType[codec.Refusal](report.Err); ok {
		report.Progress = refusal.Progress
	}
	if !a.info.Multiplexed {
		a.conn.Retire(closeReason(report.Err))
	}
	if report.Progress == codec.Unsent && !report.Final {
		a.evidence = pool.Lost
	}
	a.giveBack(codec.Outcome{})
	return report
}

func (a *StreamAllocation) giveBack(outcome codec.Outcome) codec.CloseReason {
	a.call.mu.Lock()
	evidence := a.evidence
	a.call.mu.Unlock()
	return a.call.engine.Pool.Release(a.grant, pool.Result{Outcome: outcome, Evidence: evidence})
}

func (a *StreamAllocation) failedInFlight(report Report) Report {
	if !a.claim(report.Err) {
		report.Err, report.Final, report.Progress = a.failure(), true, codec.Unanswered
		return report
	}
	a.stream.Abort(report.Err)
	report.Progress = a.stream.Progress()
	if report.Progress == codec.Unsent || report.Progress == codec.Unanswered {
		a.evidence = pool.Lost
	}
	a.tearDown(closeReason(report.Err))
	// Who configures health checks has set a bound on the wait, and looks for this error.
	report.Final = report.Err == codec.ErrConnectionLost && report.Progress == codec.Unanswered && a.call.engine.config.HealthChecks
	if cause := a.call.cancellation(); cause != nil {
		report.Err, report.Final = cause, true
	}
	return report
}

// Discard drops a response, so that the request can be sent again.
func (a *StreamAllocation) Discard() { a.fail(codec.ErrBodyClosed, codec.ByServer) }

// DropIdle closes the idle connections that are like the one that failed a.
func (a *StreamAllocation) DropIdle() { a.call.engine.Pool.DropIdle(a.conn) }

// startHeaderTimerLocked starts ResponseHeaderTimeout once the request is written.
func (a *StreamAllocation) startHeaderTimerLocked() {
	if timeout := a.call.engine.config.HeaderTimeout; timeout > 0 {
		if a.headerDue = time.Now().Add(timeout); a.call.watched {
			a.armHeaderTimerLocked()
		}
	}
}

func (a *StreamAllocation) armHeaderTimerLocked() {
	if a.headerDue.IsZero() || a.delivered || a.released {
		return
	}
	a.headerTimer = time.AfterFunc(time.Until(a.headerDue), func() {
		a.call.mu.Lock()
		late := !a.delivered && a.claimLocked(codec.ErrHeaderTimeout)
		a.call.mu.Unlock()
		if late {
			a.tearDown(codec.Aborted)
		}
	})
}
