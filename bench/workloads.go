package main

import (
	"fmt"
	"net/http"
	"time"

	"github.com/sluice/sluice/internal/load"
)

const (
	h1  = load.HTTP1
	h1s = load.HTTPS
	h2  = load.HTTP2
	// h2Limited names nginx's second HTTP/2 port, which has streamLimit.
	h2Limited load.Protocol = "HTTP/2, limited"

	kB    = 1000
	mB    = 1000 * kB
	small = 256 // bytes in a typical response
	tiny  = 2

	deadline = 30 * time.Second
)

// workloads is the benchmark. Unless a line says otherwise, one core sends
// GETs with API headers to nginx, through an http.Client with a deadline.
var workloads = []workload{
	{name: "h1/get", protocol: h1, callers: 64, reply: small, target: 2, ofFasthttp: 0.85},
	{name: "h1/post", protocol: h1, callers: 64, reply: small, upload: 512, target: 2, ofFasthttp: 0.85},
	{name: "h1/tiny", protocol: h1, callers: 64, reply: tiny, headers: noHeaders, target: 2, ofFasthttp: 0.85},
	{name: "h1/open-2k", protocol: h1, callers: 64, reply: small, rate: 2000, twoCores: true, target: 1.6},
	{name: "h1/open-10k", protocol: h1, callers: 64, reply: small, rate: 10000, twoCores: true, target: 1.6},
	{name: "h1/client-timeout", protocol: h1, callers: 64, reply: small, via: clientTimeout, target: 1.35},
	{name: "h1/1-caller", protocol: h1, callers: 1, reply: small, target: 1.35},
	{name: "h1/gzip-json", protocol: h1, callers: 64, reply: 8 * kB, style: gzipped, target: 1.35},
	{name: "h1/standard-get", protocol: h1, callers: 64, reply: small, variant: standard},
	{name: "h1/standard-post", protocol: h1, callers: 64, reply: small, upload: 512, variant: standard},
	{name: "h1/detailed-errors", protocol: h1, callers: 64, reply: small, variant: detailedErrors},
	{name: "h1/roundtrip", protocol: h1, callers: 64, reply: small, via: roundTrip, headers: noHeaders},
	{name: "h1/many-headers", protocol: h1, callers: 64, reply: small, headers: manyHeaders},
	{name: "h1/empty", protocol: h1, callers: 64, reply: 0},
	{name: "h1/chunked", protocol: h1, callers: 64, reply: 4 * kB, style: chunked},
	{name: "h1/1000-callers", protocol: h1, callers: 1000, reply: small},
	{name: "h1/1000-hosts", protocol: h1, callers: 64, reply: small, hosts: h1Hosts},
	{name: "h1/slow-backend", protocol: h1, callers: 200, reply: small, style: delayed},
	{name: "h1/slow-client-timeout", protocol: h1, callers: 200, reply: small, style: delayed, via: clientTimeout},
	{name: "h1/go-server", protocol: h1, callers: 64, reply: small, goServer: true},
	{name: "h1/middleware", protocol: h1, callers: 64, reply: small, via: middleware},
	{name: "h1/middleware-post", protocol: h1, callers: 64, reply: small, upload: 512, via: middleware},
	{name: "h1/reverse-proxy", protocol: h1, callers: 64, reply: small, via: reverseProxy},
	{name: "h1/proxy-process", protocol: h1, callers: 50, reply: small, via: proxyProcess, rate: 5000, twoCores: true},
	{name: "h1/wrapped-conn", protocol: h1, callers: 64, reply: small, via: wrappedConn},
	{name: "h1/2-cores", protocol: h1, callers: 64, reply: small, twoCores: true},
	{name: "h1/down-64kB", protocol: h1, callers: 16, reply: 64 * kB},
	{name: "h1/down-1MB", protocol: h1, callers: 4, reply: mB},
	{name: "h1/down-100MB-copy", protocol: h1, callers: 1, reply: 100 * mB, copy: true},
	{name: "h1/up-64kB", protocol: h1, callers: 16, reply: small, upload: 64 * kB, goServer: true},
	{name: "h1/up-100MB", protocol: h1, callers: 1, reply: small, upload: 100 * mB, goServer: true},
	{name: "h1/up-100MB-file", protocol: h1, callers: 1, reply: small, upload: 100 * mB, fromFile: true, goServer: true},

	{name: "tls/get", protocol: h1s, callers: 64, reply: small, target: 2, ofFasthttp: 0.85},
	{name: "tls/post", protocol: h1s, callers: 64, reply: small, upload: 512, target: 2, ofFasthttp: 0.85},
	{name: "tls/tiny", protocol: h1s, callers: 64, reply: tiny, headers: noHeaders, target: 2, ofFasthttp: 0.85},
	{name: "tls/open-2k", protocol: h1s, callers: 64, reply: small, rate: 2000, twoCores: true, target: 1.6},
	{name: "tls/open-10k", protocol: h1s, callers: 64, reply: small, rate: 10000, twoCores: true, target: 1.6},
	{name: "tls/connect-proxy", protocol: h1s, callers: 64, reply: small, via: connectProxy},
	{name: "tls/new-conn", protocol: h1s, callers: 8, reply: small, newConns: true},
	{name: "tls/new-conn-resumed", protocol: h1s, callers: 8, reply: small, newConns: true, resume: true},
	{name: "tls/down-100MB", protocol: h1s, callers: 1, reply: 100 * mB},
	{name: "tls/up-1MB", protocol: h1s, callers: 4, reply: small, upload: mB, goServer: true},

	{name: "h2/get", protocol: h2, callers: 100, reply: small, target: 2.5},
	{name: "h2/post", protocol: h2, callers: 100, reply: small, upload: 512, target: 2.5},
	{name: "h2/tiny", protocol: h2, callers: 100, reply: tiny, headers: noHeaders, target: 2.5},
	{name: "h2/open-2k", protocol: h2, callers: 64, reply: small, rate: 2000, twoCores: true, target: 1.6},
	{name: "h2/open-10k", protocol: h2, callers: 64, reply: small, rate: 10000, twoCores: true, target: 1.6},
	{name: "h2/client-timeout", protocol: h2, callers: 100, reply: small, via: clientTimeout, target: 2},
	{name: "h2/standard-get", protocol: h2, callers: 100, reply: small, variant: standard},
	{name: "h2/standard-post", protocol: h2, callers: 100, reply: small, upload: 512, variant: standard},
	{name: "h2/1-caller", protocol: h2, callers: 1, reply: small},
	{name: "h2/1000-callers", protocol: h2, callers: 1000, reply: small},
	{name: "h2/300-hosts", protocol: h2, callers: 100, reply: small, hosts: h2Hosts},
	{name: "h2/gzip-json", protocol: h2, callers: 100, reply: 8 * kB, style: gzipped},
	{name: "h2/roundtrip", protocol: h2, callers: 100, reply: small, via: roundTrip, headers: noHeaders},
	{name: "h2/middleware-post", protocol: h2, callers: 100, reply: small, upload: 512, via: middleware},
	{name: "h2/many-headers", protocol: h2, callers: 100, reply: small, headers: manyHeaders},
	{name: "h2/slow-backend", protocol: h2, callers: 200, reply: small, style: delayed},
	{name: "h2/slow-client-timeout", protocol: h2, callers: 200, reply: small, style: delayed, via: clientTimeout},
	{name: "h2/go-server", protocol: h2, callers: 100, reply: small, goServer: true},
	{name: "h2/proxy-process", protocol: h2, callers: 50, reply: small, via: proxyProcess, rate: 5000, twoCores: true},
	{name: "h2/2-cores", protocol: h2, callers: 100, reply: small, twoCores: true},
	{name: "h2/down-1MB", protocol: h2, callers: 4, reply: mB},
	{name: "h2/down-100MB-copy", protocol: h2, callers: 1, reply: 100 * mB, copy: true},
	{name: "h2/up-100MB", protocol: h2, callers: 1, reply: small, upload: 100 * mB, goServer: true},
}

// A workload is one row of the table.
type workload struct {
	name       string
	target     float64 // times less CPU than the baseline; zero means 1
	ofFasthttp float64 // a second target: fasthttp's CPU divided by sluice's

	protocol load.Protocol
	callers  int
	rate     int // arrivals a second, in an open loop; zero means a closed loop
	hosts    int // distinct IPs, if more than one
	twoCores bool
	goServer bool
	via      approach
	variant  variant
	newConns bool // one for each request
	resume   bool // every client has a cache of TLS sessions

	headers  headerSet
	upload   int // bytes; makes the request a POST
	fromFile bool
	reply    int // bytes, after decoding
	style    replyStyle
	copy     bool // the reply is consumed by io.Copy
}

// An approach is what stands between the caller, the transport and the server.
type approach int

const (
	clientDeadline approach = iota // http.Client, with a deadline in the context
	roundTrip                      // the transport alone, with no deadline
	clientTimeout                  // http.Client with Timeout
	middleware                     // a RoundTripper that clones the request and wraps the bodies
	reverseProxy                   // httputil.ReverseProxy
	proxyProcess                   // the same behind an http.Server, in a process that h2load calls
	connectProxy                   // a CONNECT tunnel
	wrappedConn                    // a DialContext that returns its own net.Conn type
)

// A variant is a way to use sluice that should cost little more than direct
// use. Its row measures both.
type variant int

const (
	directUse      variant = iota
	standard               // through Transport.Standard
	detailedErrors         // with DetailedErrors on
)

// maxOverDirect is the target for a variant's CPU divided by that of direct use.
const maxOverDirect = 1.1

type headerSet int

const (
	apiHeaders  headerSet = iota // four fixed fields, and an ID that changes
	noHeaders                    // only what the transport adds
	manyHeaders                  // apiHeaders and twenty more
)

func (s headerSet) header() http.Header {
	if s == noHeaders {
		return nil
	}
	header := load.APIHeader()
	if s == manyHeaders {
		for i := range 20 {
			header.Set(fmt.Sprintf("X-Context-%d", i), fmt.Sprintf("v=%x", load.Payload(4+i)))
		}
	}
	return header
}

// A replyStyle is how nginx sends a response.
type replyStyle string

const (
	plain       replyStyle = ""
	chunked     replyStyle = "chunked"
	gzipped     replyStyle = "gzip"
	delayed     replyStyle = "delayed"   // by backendDelay
	afterUpload replyStyle = "upload"    // once the request's body has been read
	longHead    replyStyle = "long-head" // after 4.8 kB of header fields
)

// backendDelay is how long the slow backend takes.
const backendDelay = 20 * time.Millisecond

// A resource is a response that a server offers.
type resource struct {
	style replyStyle
	size  int
}

// path returns the start of the paths that lead to r.
func (r resource) path() string {
	if r.style == plain {
		return load.PayloadPath(r.size)
	}
	return fmt.Sprintf("/%s/%d/", r.style, r.size)
}

func (w workload) resource() resource {
	if w.upload > 0 && !w.goServer {
		return resource{afterUpload, w.reply}
	}
	return resource{w.style, w.reply}
}

// workloadNamed returns the row of workloads that has the name.
func workloadNamed(name string) (workload, error) {
	for _, w := range workloads {
		if w.name == name {
			return w, nil
		}
	}
	return workload{}, fmt.Errorf("this build has no workload %s", name)
}

// huge reports whether one request takes a good part of a round.
func (w workload) huge() bool { return max(w.upload, w.reply) > mB }

// goal returns the gain that sluice should reach.
func (w workload) goal() float64 { return max(w.target, 1) }
