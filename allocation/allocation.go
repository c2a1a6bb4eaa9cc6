package allocation

import (
	"cmp"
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

// A phase is how far an allocation has got. It only moves down this list, in
// enter and claim.
type phase uint8

const (
	unopened phase = iota // only RoundTrip's goroutine can end it
	awaiting              // its stream is open, and the final head has not come
	answered              // the final head has
	released              // its grant has gone back to the pool, or is about to
)

// A StreamAllocation is one attempt at a call. It holds a grant on a connection
// from Run until release or fail, whichever comes first, and is never reused.
type StreamAllocation struct {
	call   *Call
	grant  pool.Grant
	info   *codec.Info
	stream codec.Stream
	upload *upload // nil if the request went out whole

	reached    codec.Phase // for an error to name
	askedClose bool        // the request asked for the connection to close
	kept       bool        // it has been released, but holds its grant for the next attempt
	inherited  bool        // its grant was the last attempt's

	// The call's lock guards the rest.
	phase       phase
	evidence    pool.Evidence // what the response says of the connection
	status      int32         // with headAfter, a pool.Head, packed to keep a Call in its size class
	headAfter   time.Duration
	cause       error         // why it failed
	tornDown    chan struct{} // made with cause, and closed once the grant is back
	sendSteps   sendSteps
	headerDue   time.Time
	headerTimer *time.Timer
}

// A Report says how an attempt went, for the decision on a retry.
type Report struct {
	Err            error // nil if there is a response
	Progress       codec.Progress
	Final          bool // no connection is to blame: a cancel, a timeout, a failed dial, a bad request
	BodyFailed     bool // Err is the request body's
	Pooled         bool // the connection had been used or idle
	HasAlternative bool // its host has another route
	IdleTimeout    bool // the response is a 408 that closes its connection

	// The transport sets these.
	FollowUp  bool // the response turns the request away unprocessed, and says how to mend it
	NeedsConn bool // the mended request is good only on the same connection
}

// Allocate returns the allocation for the call's next attempt.
func (c *Call) Allocate(target *route.Target) *StreamAllocation {
	a := &c.first
	c.attempts++
	if c.attempts > 1 {
		a = new(StreamAllocation)
		a.inherit(c.current)
		c.engine.Pool.CountRetry(target.Address)
	}
	a.call = c
	c.mu.Lock()
	defer c.mu.Unlock()
	c.current = a
	return a
}

// Run sends the request and reads the final head into resp. After a report
// with no error, the caller must call Deliver, Discard or Keep. fit may be nil.
func (a *StreamAllocation) Run(head *codec.Request, target *route.Target, fit Fitter, resp *Response, now time.Time) Report {
	if err := a.acquire(target, now); err != nil {
		return Report{Err: err, Progress: codec.Unsent, Final: true}
	}
	report := Report{Pooled: a.grant.Reused || a.grant.WasIdle, HasAlternative: a.grant.HasAlternative}
	head.Pooled = report.Pooled
	a.reached = codec.PhaseWrite
	if err := a.open(head, fit); err != nil {
		return a.failedToOpen(err, report)
	}
	if err := a.readFinalHead(&resp.Response); err != nil {
		return a.failedInFlight(err, report)
	}
	resp.TLS = a.info.TLS
	a.reached = codec.PhaseWait
	report.IdleTimeout = resp.StatusCode == http.StatusRequestTimeout && resp.Close
	evidence := pool.Answered
	if resp.StatusCode == http.StatusMisdirectedRequest && a.grant.Borrowed {
		evidence = pool.Misdirected
		report.Progress = codec.Refused
	}
	if cause := a.enter(answered, evidence, a.grant.Head(resp.StatusCode)); cause != nil {
		return a.failedInFlight(cause, report)
	}
	if a.upload != nil {
		a.upload.heed(&resp.Response)
	}
	return report
}

// enter moves the allocation on, and returns an error if it has failed or its call has been aborted.
func (a *StreamAllocation) enter(next phase, evidence pool.Evidence, head pool.Head) error {
	a.call.mu.Lock()
	defer a.call.mu.Unlock()
	if a.phase == released {
		return a.cause
	}
	a.phase = next
	a.evidence = evidence
	a.status = int32(head.Status)
	a.headAfter = head.After
	if next == awaiting {
		a.armHeaderTimerLocked()
	} else {
		a.stopHeaderTimerLocked()
	}
	return a.call.cause
}

// acquire gets a grant and tells the trace.
func (a *StreamAllocation) acquire(target *route.Target, now time.Time) error {
	c := a.call
	if c.trace != nil && c.trace.GetConn != nil {
		c.trace.GetConn(net.JoinHostPort(c.engine.config.Dialer.FirstHop(target)))
		now = time.Now()
	}
	traced := c.trace != nil && c.trace.GotConn != nil
	grant := a.grant
	var err error
	if !a.inherited {
		grant, err = c.engine.Pool.Acquire((*callContext)(c), target, now)
	}
	// Open would find a dead connection too, but only after the trace had seen it.
	for traced && err == nil && grant.WasIdle && !grant.Conn.Codec.Alive() {
		c.engine.Pool.Release(grant, pool.Result{Outcome: codec.Outcome{Retire: codec.ByServer}})
		grant, err = c.engine.Pool.Acquire((*callContext)(c), target, time.Now())
	}
	a.grant = grant
	if err == nil {
		a.info = grant.Conn.Codec.Info()
		if traced {
			c.trace.GotConn(httptrace.GotConnInfo{Conn: a.info.NetConn, Reused: grant.Reused, WasIdle: grant.WasIdle, IdleTime: grant.IdleFor})
		}
	}
	// A request that was cancelled while it waited must not be sent.
	if cause := c.abortIfCancelled(); cause != nil {
		a.returnUnused(pool.Result{})
		return cause
	}
	return err
}

// open opens the stream and starts the upload, if there is one.
func (a *StreamAllocation) open(head *codec.Request, fit Fitter) error {
	c := a.call
	config := &c.engine.config
	if head.Length < 0 && !a.info.Multiplexed && !head.Chunked {
		c.dropEmptyBody(head)
	}
	head.Payload = c.payload.bytes
	if fit != nil {
		fitted, err := fit((*callContext)(c), head, a.grant.Conn.Route(), a.use())
		if err != nil {
			a.reached = codec.PhaseProxy
			return codec.RequestError{Err: err}
		}
		head = fitted
	}
	a.askedClose = head.Close
	if head.Close && a.info.Multiplexed {
		// HTTP/2 has no "Connection: close", so stop giving this connection new streams.
		a.grant.Conn.Retire(codec.ByClient, nil)
	}
	// On HTTP/1, net/http tells the trace of the wait even if it takes no time.
	awaitsContinue := head.ExpectContinue && head.HasBody && (config.ContinueTimeout > 0 || !a.info.Multiplexed)
	if awaitsContinue {
		head.Payload = nil
	}
	if config.HeaderTimeout > 0 {
		head.Watcher = (*sendWatcher)(a)
	}
	stream, uploading, err := a.grant.Conn.Codec.Open((*callContext)(c), head)
	if err != nil {
		return err
	}
	a.stream = stream
	if uploading {
		a.upload = newUpload(a, head, awaitsContinue)
	}
	if cause := a.enter(awaiting, pool.NoEvidence, pool.Head{}); cause != nil {
		a.fail(cause, requestFailed)
	}
	if c.trace != nil && c.trace.WroteHeaders != nil {
		c.trace.WroteHeaders()
	}
	if uploading {
		go a.upload.run()
	} else {
		a.wroteRequest(nil)
	}
	return nil
}

func (a *StreamAllocation) wroteRequest(err error) {
	c := a.call
	if c.trace != nil && c.trace.WroteRequest != nil {
		c.trace.WroteRequest(httptrace.WroteRequestInfo{Err: err})
	}
	if c.engine.config.HeaderTimeout > 0 {
		a.noteSendStep(traceTold)
	}
}

// readFinalHead passes 1xx responses to the upload and the trace, and returns the next.
func (a *StreamAllocation) readFinalHead(resp *http.Response) error {
	trace := a.call.trace
	limit := a.call.engine.config.MaxHeadBytes
	var interim floodMeter
	for {
		size, err := a.stream.ReadHead(resp, limit)
		if err != nil || !codec.Informational(resp.StatusCode) {
			return err
		}
		if interim.overflows() {
			return codec.ErrTooManyInterim
		}
		if resp.StatusCode == http.StatusContinue {
			if trace != nil && trace.Got100Continue != nil {
				trace.Got100Continue()
			}
			if a.upload != nil {
				a.upload.advance(sending)
			}
		}
		if trace == nil || trace.Got1xxResponse == nil {
			limit -= size
		} else if err := trace.Got1xxResponse(resp.StatusCode, textproto.MIMEHeader(resp.Header)); err != nil {
			return err
		}
	}
}

// A floodMeter tells a flood of 1xx responses from a long job's steady "102 Processing".
type floodMeter struct {
	count int
	since time.Time
}

func (m *floodMeter) overflows() bool {
	if time.Since(m.since) >= patience {
		*m = floodMeter{since: time.Now()}
	}
	m.count++
	return m.count > codec.MaxInformational
}

func (a *StreamAllocation) failedToOpen(err error, report Report) Report {
	report.Err = err
	report.Progress = codec.Unsent
	var result pool.Result
	refusal, refused := errors.AsType[codec.Refusal](err)
	_, invalid := errors.AsType[codec.RequestError](err)
	cause := a.call.abortIfCancelled()
	switch {
	case cause != nil:
		report.Err = cause
		report.Final = true
	case invalid:
		report.Final = true
	case refused:
		report.Progress = refusal.Progress
	default:
		result.Evidence = pool.Lost
	}
	if !a.info.Multiplexed && !invalid {
		result.Outcome = connectionFailed.outcome(err)
	}
	a.returnUnused(result)
	return report
}

func (a *StreamAllocation) failedInFlight(err error, report Report) Report {
	// A cancel that nobody has seen yet may be why the read failed.
	cause := a.call.abortIfCancelled()
	live := a.fail(err, connectionFailed)
	report.Final = !live || cause != nil
	report.Err = cmp.Or(cause, a.awaitFailure())
	// Progress is exact only after Abort, which a starved goroutine's fail may not have reached yet.
	a.stream.Abort(report.Err)
	report.Progress = a.stream.Progress()
	if report.Progress != codec.Unsent && (a.upload == nil || a.upload.is(written)) {
		a.reached = codec.PhaseWait
	}
	report.BodyFailed = a.upload != nil && a.upload.is(bodyFailed)
	return report
}

// Discard drops the response, if any, so that the request can be sent again.
func (a *StreamAllocation) Discard() { a.fail(codec.ErrServerClosedIdle, connectionFailed) }
