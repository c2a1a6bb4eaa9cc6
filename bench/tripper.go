package main

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/sluice/sluice/internal/load"
)

// A bareTripper shows what the http.RoundTripper interface costs by itself. It
// is the bare socket behind an http.Client: it sends prepared bytes, and does
// no more to the answer than put it in an http.Response. It has no pool, checks
// nothing and cannot be cancelled.
type bareTripper struct{ *socketCaller }

func (c *socketCaller) callThroughClient() load.Call {
	return c.Call((&http.Client{Transport: bareTripper{c}}).Do)
}

type bareResponse struct {
	http.Response
	bytes.Reader
}

func (t bareTripper) RoundTrip(req *http.Request) (*http.Response, error) {
	id := req.URL.Path[len(req.URL.Path)-load.IDLength:]
	for _, slot := range t.idSlots {
		copy(t.message[slot:], id)
	}
	head, body, err := t.exchange()
	if err != nil {
		return nil, err
	}
	if len(body) != t.ReplySize {
		return nil, errors.New("the response did not come in one read")
	}
	_, lines, _ := strings.Cut(string(head), "\r\n")
	values := make([]string, 0, strings.Count(lines, "\n")+1)
	header := make(http.Header, cap(values))
	for line := range strings.SplitSeq(lines, "\r\n") {
		name, value, _ := strings.Cut(line, ": ")
		values = append(values, value)
		header[name] = values[len(values)-1:]
	}
	resp := &bareResponse{Response: http.Response{StatusCode: http.StatusOK, Header: header, Request: req}}
	resp.Reset(body)
	resp.Body = io.NopCloser(&resp.Reader)
	return &resp.Response, nil
}
