package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/sluice/sluice/internal/load"
)

const (
	// rounds is how many turns each client's time is split into.
	rounds = 3
	// builtInReplySize is the size of the built-in server's responses.
	builtInReplySize = 256
)

// compareBuiltIn compares the clients on each protocol of the built-in server.
func compareBuiltIn(ctx context.Context, o *options, out *report) error {
	cert, err := load.NewCertificate()
	if err != nil {
		return err
	}
	addrs, stop, err := load.Server.Start(cert)
	if err != nil {
		return err
	}
	defer stop()
	o.tls = cert.ClientConfig()
	fmt.Fprintf(out.stderr, "%d callers GET %d bytes of JSON from a Go server in a child process, with API headers and a deadline.\n",
		o.callers, builtInReplySize)
	for _, protocol := range load.Protocols {
		request := &load.Request{
			Method: http.MethodGet, Header: load.APIHeader(), Timeout: o.timeout,
			URLs:       []string{protocol.Origin(addrs[protocol]) + load.PayloadPath(builtInReplySize)},
			UniquePath: true, SendID: true, Check: true, ReplySize: builtInReplySize,
		}
		if err := compare(ctx, o, out, comparison{Protocol: string(protocol)}, request); err != nil {
			return err
		}
	}
	return nil
}

// compareEndpoint compares the clients on the user's URL.
func compareEndpoint(ctx context.Context, o *options, out *report) error {
	request := &load.Request{
		Method: o.method, URLs: []string{o.url.String()}, Host: o.header.Get("Host"),
		Header: o.header, Body: o.body, Timeout: o.timeout,
	}
	o.header.Del("Host")
	shown := *o.url
	shown.User, shown.RawQuery = nil, "" // either may hold a secret

	resp, err := probe(o, request)
	if err != nil {
		return fmt.Errorf("%s %s failed, so no load was sent: %s%s", o.method, &shown, load.Describe(err), advice(err))
	}
	if resp.StatusCode >= 300 {
		fmt.Fprintf(out.stderr, "Warning: the endpoint answers %s, and that is the response that will be measured.\n", resp.Status)
	}
	pace := "as fast as they can"
	if o.rate > 0 {
		pace = fmt.Sprintf("at most %d requests a second", o.rate)
	}
	fmt.Fprintf(out.stderr, "%d clients take %v each, sending %d at a time, %s.\n", len(load.Transports), o.duration, o.callers, pace)
	return compare(ctx, o, out, comparison{Method: o.method, URL: shown.String(), Protocol: resp.Proto}, request)
}

// probe sends one request through net/http, so that an endpoint that cannot
// be reached gets one message and no load.
func probe(o *options, request *load.Request) (resp *http.Response, err error) {
	transport := load.NewTransport(load.Baseline, load.Settings{TLS: o.tls})
	defer transport.Close()
	_, err = request.Call(func(req *http.Request) (*http.Response, error) {
		resp, err = newClient(transport).Do(req)
		return resp, err
	})(0)
	return resp, err
}

// advice names the flag or the change that is likely to cure err.
func advice(err error) string {
	_, untrusted := errors.AsType[x509.UnknownAuthorityError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	switch {
	case untrusted:
		return " (name its CA's certificate with -ca FILE)"
	case notTLS || errors.Is(err, http.ErrSchemeMismatch):
		return " (try http:// in place of https://)"
	case errors.Is(err, context.DeadlineExceeded):
		return " (allow more time with -timeout)"
	}
	return ""
}

func newClient(t load.Transport) *http.Client {
	return &http.Client{
		Transport:     t.RoundTripper,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// compare sends request through each client and adds c, completed, to out.
func compare(ctx context.Context, o *options, out *report, c comparison, request *load.Request) (err error) {
	turn := o.duration / rounds
	plan := load.Plan{Callers: o.callers, Rate: float64(o.rate), Duration: turn, Warmup: min(turn/3, time.Second)}
	if o.rate == 0 {
		plan.WarmupCalls = 2 * o.callers
	}
	var contenders []load.Contender
	for _, name := range load.Transports {
		contenders = append(contenders, load.Contender{Name: name, Round: func() (load.Result, error) {
			defer fmt.Fprint(out.stderr, ".")
			transport := load.NewTransport(name, load.Settings{TLS: o.tls})
			do := newClient(transport).Do
			return load.Run(ctx, plan, transport.Client(func() load.Call { return request.Call(do) })), nil
		}})
	}
	fmt.Fprintf(out.stderr, "\nMeasuring %s ", c.Protocol)
	c.Callers, c.Rate = o.callers, o.rate
	c.Clients, err = load.Compare(ctx, contenders, rounds)
	fmt.Fprintln(out.stderr)
	if err == nil {
		out.add(c)
	}
	return err
}
