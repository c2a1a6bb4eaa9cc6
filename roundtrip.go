package sluice

import (
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/sluice/sluice/allocation"
	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/route"
)

// RoundTrip implements [http.RoundTripper]. The connection or stream is held
// until the response's body is read to its end or closed.
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	e := t.engine()
	body := req.Body
	switch {
	case t.settings.err != nil:
		return nil, reject(req, body, t.settings.err)
	case req.URL == nil:
		return nil, reject(req, body, errors.New("http: nil Request.URL"))
	case req.Header == nil:
		return nil, reject(req, body, errors.New("http: nil Request.Header"))
	}
	if protocols := t.registered.Load(); protocols != nil && (*protocols)[req.URL.Scheme] != nil {
		resp, rewound, err := offer((*protocols)[req.URL.Scheme], req)
		if err == nil {
			return resp, nil
		} else if err != http.ErrSkipAltProtocol {
			return resp, mark(req, err, !Unsent(err))
		}
		body = rewound
	}

	proxy, err := t.settings.proxyFor(req) // first, since some Proxy functions add headers
	if err != nil {
		return nil, reject(req, body, err)
	}
	head, err := codec.NewRequest(req)
	if err != nil {
		return nil, reject(req, body, err)
	}
	defer head.Free()
	target, err := t.settings.targetFor(req.URL, proxy, head.Upgrade)
	if err == nil {
		err = t.settings.complete(head, &target)
	}
	if err != nil {
		return nil, reject(req, body, err)
	}
	now := time.Now()
	call, err := e.Begin(req, body, head, now)
	if err != nil {
		return nil, reject(req, body, err)
	}
	defer call.Leave()
	resp, mayHaveRun, err := t.attempt(call, req, head, &target, now)
	if err != nil {
		return nil, mark(req, call.Fail(err, mayHaveRun), mayHaveRun)
	}
	return resp, nil
}

// attempt sends the request until it has a response or may not be retried.
func (t *Transport) attempt(call *allocation.Call, req *http.Request, head *codec.Request, target *route.Target, now time.Time) (_ *http.Response, mayHaveRun bool, err error) {
	replayable := head.Idempotent && (!head.HasBody || req.GetBody != nil)
	var spent retryBudget
	for ; ; now = time.Now() {
		a := call.Allocate(target)
		resp := new(allocation.Response)
		report := a.Run(head, target, resp, now)
		mayHaveRun = mayHaveRun || report.Progress.MayHaveRun()

		if errors.Is(report.Err, codec.ErrConnectionLost) && report.Progress == codec.Unanswered && t.http2().SendPingTimeout > 0 {
			report.Final = true
		}
		retry := spent.decide(report, replayable)
		if errors.Is(report.Err, codec.ErrHTTP1Required) {
			t.settings.fallBackToHTTP1(req.URL, target)
		}
		if !retry.again || !call.PrepareResend() {
			if report.Err != nil {
				return nil, mayHaveRun, report.Err
			}
			delivered, err := a.Deliver(resp, head.AcceptEncoding != "")
			return delivered, true, err
		}
		a.Discard()
		if err := call.Rewind(); err != nil {
			return nil, mayHaveRun, err
		}
		if err := call.Pause(jitter(retry.after)); err != nil {
			return nil, mayHaveRun, err
		}
	}
}

// reject fails a request that has not been tried.
func reject(req *http.Request, body io.ReadCloser, err error) error {
	if body != nil {
		body.Close()
	}
	return mark(req, err, false)
}
