package sluice

import (
	"errors"
	"io"
	"net/http"
	"sync/atomic"
)

// offer gives req to a registered protocol. If that declines, offer returns
// http.ErrSkipAltProtocol and a body that is still whole.
func offer(rt http.RoundTripper, req *http.Request) (_ *http.Response, body io.ReadCloser, err error) {
	if req.Body == nil || req.Body == http.NoBody {
		resp, err := rt.RoundTrip(req)
		return resp, req.Body, err
	}
	lent := &lentBody{ReadCloser: req.Body}
	copied := *req
	copied.Body = lent
	resp, err := rt.RoundTrip(&copied)
	if err != http.ErrSkipAltProtocol || !lent.read.Load() && !lent.closed.Load() {
		return resp, req.Body, err
	}
	lent.Close()
	if req.GetBody == nil {
		return nil, nil, errors.New("sluice: a registered protocol used the request body and then declined, and there is no GetBody")
	}
	body, err = req.GetBody()
	if err != nil {
		return nil, nil, err
	}
	return nil, body, http.ErrSkipAltProtocol
}

// A lentBody notes what a registered protocol does to a request body.
type lentBody struct {
	io.ReadCloser
	read, closed atomic.Bool
}

func (b *lentBody) Read(p []byte) (int, error) {
	b.read.Store(true)
	return b.ReadCloser.Read(p)
}

func (b *lentBody) Close() error {
	if b.closed.Swap(true) {
		return nil
	}
	return b.ReadCloser.Close()
}
