package sluice

import (
	"errors"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/sluice/sluice/allocation"
	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

// RoundTrip implements [http.RoundTripper]. The connection or stream is held
// until the response's body is read to its end or closed.
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	t.engine()
	if t.settings.detailedErrors {
		return t.roundTripInDetail(req)
	}
	resp, end := t.roundTrip(req)
	if end.err != nil {
		return resp, mark(req.Context(), end.err, end.isUnsent(req))
	}
	return resp, nil
}

// roundTripInDetail is RoundTrip under DetailedErrors.
func (t *Transport) roundTripInDetail(req *http.Request) (*http.Response, error) {
	d := describer{settings: &t.settings, began: time.Now()}
	if req.URL != nil {
		d.origin = url.URL{Scheme: req.URL.Scheme, Host: req.URL.Host}
	}
	resp, end := t.roundTrip(req)
	d.place = end.call.Place()
	if end.err != nil {
		d.unsent = end.isUnsent(req)
		return resp, d.describe(end.err)
	}
	// An upgraded connection is the caller's own, and a registered protocol's body is not ours.
	_, upgraded := resp.Body.(io.Writer)
	if end.call != nil && !upgraded && resp.Body != http.NoBody {
		d.place.Phase = PhaseBody
		resp.Body = &describedBody{resp.Body, d}
	}
	return resp, nil
}

// An ending is how a request left roundTrip.
type ending struct {
	err        error
	mayHaveRun bool
	call       *allocation.Call // nil if it was never begun
}

func (e ending) isUnsent(req *http.Request) bool {
	// After a redirect, the request that the caller made has been processed.
	return !e.mayHaveRun && req.Response == nil
}

func (t *Transport) roundTrip(req *http.Request) (*http.Response, ending) {
	body := req.Body
	switch {
	case t.settings.err != nil:
		return nil, reject(body, t.settings.err)
	case req.URL == nil:
		return nil, reject(body, errors.New("http: nil Request.URL"))
	case req.Header == nil:
		return nil, reject(body, errors.New("http: nil Request.Header"))
	}
	if protocols := t.registered.Load(); protocols != nil && (*protocols)[req.URL.Scheme] != nil {
		resp, rewound, err := offer((*protocols)[req.URL.Scheme], req)
		if err != http.ErrSkipAltProtocol {
			return resp, ending{err: err, mayHaveRun: !Unsent(err)}
		}
		body = rewound
	}

	var single [1]*url.URL
	proxies, err := t.settings.proxiesFor(req, &single) // first, since some Proxy functions add headers
	if err != nil {
		return nil, reject(body, err)
	}
	head, err := codec.NewRequest(req)
	if err != nil {
		return nil, reject(body, err)
	}
	defer head.Free()
	t.settings.complete(head)
	target, err := t.settings.targetFor(req.URL, proxies, head.Upgrade)
	if err != nil {
		return nil, reject(body, err)
	}
	forwarding, err := t.settings.dialer.Forwarding(&target, head)
	if err != nil {
		return nil, reject(body, err)
	}
	now := time.Now()
	call, err := t.started.Load().Begin(req, body, head, now)
	if err != nil {
		return nil, reject(body, err)
	}
	defer call.Leave()
	resp, mayHaveRun, err := t.attempt(call, req, head, &target, forwarding, now)
	if err != nil {
		err = call.Fail(&target, err, mayHaveRun)
	}
	return resp, ending{err, mayHaveRun, call}
}

// attempt sends the request until it has a response or may not be retried. forwarding may be nil.
func (t *Transport) attempt(call *allocation.Call, req *http.Request, head *codec.Request, target *route.Target, forwarding *route.Forwarding, now time.Time) (_ *http.Response, mayHaveRun bool, err error) {
	var spent retryBudget
	var fit allocation.Fitter
	if forwarding != nil {
		fit = forwarding.Fit
	}
	for ; ; now = time.Now() {
		a := call.Allocate(target)
		resp := new(allocation.Response)
		report := a.Run(head, target, fit, resp, now)
		if forwarding != nil {
			heedProxy(forwarding, a, &resp.Response, &report)
		}
		mayHaveRun = mayHaveRun || report.Progress.MayHaveRun()
		if report.BodyFailed && !t.settings.detailedErrors {
			mayHaveRun = true // callers compare their body's error with ==, so it cannot carry a mark
		}

		retry := spent.decide(report, head.Replayable)
		if errors.Is(report.Err, codec.ErrHTTP1Required) {
			t.settings.fallBackToHTTP1(req.URL, target)
		}
		if !retry.again || !call.PrepareResend() {
			if report.Err != nil {
				return nil, mayHaveRun, report.Err
			}
			if alt := t.settings.alternative; alt != nil && alt.Observe(target.Address, &resp.Response) {
				t.started.Load().Pool.SeekAlternative(req.Context(), target.Address)
			}
			delivered, err := a.Deliver(resp, head.AcceptEncoding != "")
			return delivered, true, err
		}
		if retry.sameConn {
			a.Keep(report.NeedsConn)
		} else {
			a.Discard()
		}
		if err := call.Rewind(); err != nil {
			return nil, mayHaveRun, err
		}
		if err := call.Pause(jitter(retry.after)); err != nil {
			return nil, mayHaveRun, err
		}
	}
}

// heedProxy adds to an attempt's report what signing in to a proxy means for it.
func heedProxy(forwarding *route.Forwarding, a *allocation.StreamAllocation, resp *http.Response, report *allocation.Report) {
	switch {
	case report.Err != nil && forwarding.SentStandIn():
		report.Progress = codec.Unsent
	case report.Err == nil && forwarding.FollowsUp(resp):
		report.Progress = codec.Refused
		report.FollowUp = true
		report.NeedsConn = forwarding.NeedsConn()
		a.AwaitUpload(report.NeedsConn)
	}
}

// reject fails a request that has not been tried.
func reject(body io.ReadCloser, err error) ending {
	if body != nil {
		body.Close()
	}
	return ending{err: err}
}
