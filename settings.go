package sluice

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/sluice/sluice/allocation"
	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/codec/h1"
	"github.com/sluice/sluice/codec/h2"
	"github.com/sluice/sluice/internal/alternative"
	"github.com/sluice/sluice/internal/bounded"
	"github.com/sluice/sluice/internal/stdlib"
	"github.com/sluice/sluice/route"
)

// What zero means in the fields of a Transport.
const (
	defaultIdlePerHost  = 1024
	defaultIdleTimeout  = 5 * time.Minute
	defaultMaxHeadBytes = 10 << 20
	defaultReadBuffer   = 8 << 10
	defaultWriteBuffer  = 64 << 10
	defaultHeaderTable  = 4 << 10
	defaultFrameSize    = 256 << 10
	defaultPingTimeout  = 15 * time.Second
)

// settings is what RoundTrip itself needs of a Transport's fields.
type settings struct {
	err            error // a field makes no sense
	proxy          func(*http.Request) (*url.URL, error)
	proxies        func(*http.Request) ([]*url.URL, error)
	dialer         *route.Dialer
	alternative    alternative.Protocol // nil unless another module has offered one
	acceptEncoding string
	singleUse      bool
	detailedErrors bool
	// http1Hosts are those that have answered HTTP_1_1_REQUIRED.
	http1Hosts *bounded.Map[route.Address, struct{}]
}

const maxHTTP1Hosts = 1024

func (t *Transport) readSettings() settings {
	s := settings{err: t.check(), proxy: t.Proxy, proxies: t.Proxies, dialer: t.routeDialer(), singleUse: t.DisableKeepAlives, detailedErrors: t.DetailedErrors}
	s.http1Hosts = bounded.New[route.Address, struct{}](maxHTTP1Hosts)
	var names []string
	for _, d := range t.decoders() {
		names = append(names, d.Encoding)
	}
	s.acceptEncoding = strings.Join(names, ", ")
	return s
}

var errProxyAndProxies = errors.New("sluice: invalid Transport: Proxy and Proxies are both set: set Proxy to nil (New sets it); " +
	"with Standard, do that and set Proxies first, and leave the result's Proxy unchanged")

// check is lenient with net/http's fields, as net/http is.
func (t *Transport) check() error {
	guarded := t.Dialer != nil && (t.Dialer.Control != nil || t.Dialer.ControlContext != nil)
	problem := ""
	switch {
	case t.Proxy != nil && t.Proxies != nil:
		return errProxyAndProxies
	case t.MaxConnLifetime < 0:
		problem = "MaxConnLifetime is negative"
	case t.MaxQueuedPerHost < 0:
		problem = "MaxQueuedPerHost is negative"
	case t.MaxRequestsPerHost < 0:
		problem = "MaxRequestsPerHost is negative"
	case t.DNSCacheTTL < 0:
		problem = "DNSCacheTTL is negative"
	case t.BodyIdleTimeout < 0:
		problem = "BodyIdleTimeout is negative"
	case t.Balance && t.DialTLSContext != nil:
		problem = "Balance cannot choose IPs for DialTLSContext"
	case t.Balance && t.leavesDNSToDialContext():
		problem = "Balance with DialContext needs a Resolver, such as net.DefaultResolver"
	case t.DNSCacheTTL > 0 && t.leavesDNSToDialContext():
		problem = "DNSCacheTTL with DialContext needs a Resolver, such as net.DefaultResolver"
	case t.DialContext != nil && guarded:
		problem = "DialContext would bypass Dialer's Control function"
	case t.DialTLSContext != nil && guarded:
		problem = "DialTLSContext would bypass Dialer's Control function"
	}
	for _, d := range t.Decoders {
		if !httpguts.ValidHeaderFieldName(d.Encoding) || d.NewReader == nil {
			problem = fmt.Sprintf("Decoders: %q needs a NewReader and a one-word Encoding", d.Encoding)
		}
	}
	for _, s := range t.ProxyAuth {
		if !httpguts.ValidHeaderFieldName(s.Name) || s.Begin == nil {
			problem = fmt.Sprintf("ProxyAuth: %q needs a Begin and a one-word Name", s.Name)
		}
	}
	if problem == "" {
		return nil
	}
	return errors.New("sluice: invalid Transport: " + problem)
}

func (t *Transport) leavesDNSToDialContext() bool {
	return t.DialContext != nil && stdlib.DialerOf(t.DialContext) == nil && t.Resolver == nil
}

// protocols follows net/http's rules, under which customising the dial or TLS
// turns HTTP/2 off unless it is asked for.
func (t *Transport) protocols() (p http.Protocols) {
	p.SetHTTP1(true)
	switch {
	case godebug("http2client") == "0":
	case t.Protocols != nil && *t.Protocols != http.Protocols{}:
		return *t.Protocols
	case t.Protocols != nil:
	case t.TLSNextProto != nil:
		p.SetHTTP2(t.TLSNextProto["h2"] != nil)
	default:
		p.SetHTTP2(t.attemptsHTTP2())
	}
	return p
}

func (t *Transport) attemptsHTTP2() bool {
	customised := t.TLSClientConfig != nil || t.DialContext != nil || t.DialTLSContext != nil
	return t.ForceAttemptHTTP2 || !customised
}

// godebug returns a GODEBUG setting. The environment overrides what the
// program was built with, by //go:debug lines or go.mod.
func godebug(name string) (value string) {
	settings := os.Getenv("GODEBUG")
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, s := range build.Settings {
			if s.Key == "DefaultGODEBUG" {
				settings = s.Value + "," + settings
			}
		}
	}
	for setting := range strings.SplitSeq(settings, ",") {
		if v, found := strings.CutPrefix(setting, name+"="); found {
			value = v
		}
	}
	return value
}

func (t *Transport) http2() http.HTTP2Config { return *cmp.Or(t.HTTP2, &http.HTTP2Config{}) }

func (t *Transport) maxHeadBytes() int {
	return int(min(positiveOr(t.MaxResponseHeaderBytes, defaultMaxHeadBytes), 1<<30))
}

func positiveOr[T int | int64 | time.Duration](value, otherwise T) T {
	if value > 0 {
		return value
	}
	return otherwise
}

// withinOr is for HTTP2Config, whose invalid values mean the default.
func withinOr(value, least, most, otherwise int) int {
	if least <= value && value <= most {
		return value
	}
	return otherwise
}

// decoders lists the caller's first, so that one of them can replace gzip's.
func (t *Transport) decoders() (all []Decoder) {
	if t.DisableCompression {
		return nil
	}
	for _, d := range append(slices.Clone(t.Decoders), allocation.Gzip) {
		if !slices.ContainsFunc(all, func(other Decoder) bool { return strings.EqualFold(other.Encoding, d.Encoding) }) {
			all = append(all, d)
		}
	}
	return all
}

func (t *Transport) engineConfig() allocation.Config {
	return allocation.Config{
		Dialer:          t.settings.dialer,
		HeaderTimeout:   max(t.ResponseHeaderTimeout, 0),
		ContinueTimeout: t.ExpectContinueTimeout,
		BodyIdleTimeout: t.BodyIdleTimeout,
		MaxHeadBytes:    t.maxHeadBytes(),
		WriteBufferSize: positiveOr(t.WriteBufferSize, defaultWriteBuffer),
		Decoders:        t.decoders(),
		LeakStacks:      t.LeakStacks,
	}
}

// proxiesFor checks req's URL and returns its proxies, if any. The choice of a
// Proxy function goes in single, so that it takes no allocation.
func (s *settings) proxiesFor(req *http.Request, single *[1]*url.URL) (proxies []*url.URL, err error) {
	switch scheme := req.URL.Scheme; {
	case scheme != "http" && scheme != "https":
		return nil, fmt.Errorf("%w %q", codec.ErrScheme, scheme)
	case req.URL.Host == "":
		return nil, errors.New("http: no Host in request URL")
	case s.proxies != nil:
		return listProxies(s.proxies, req)
	case s.proxy == nil:
		return nil, nil
	}
	single[0], err = s.proxy(req)
	return single[:], err
}

// listProxies calls a Proxies function. An empty list is more likely a mistake than a wish to go direct.
func listProxies(list func(*http.Request) ([]*url.URL, error), req *http.Request) ([]*url.URL, error) {
	proxies, err := list(req)
	if err == nil && len(proxies) == 0 {
		return nil, errors.New("sluice: Proxies returned an empty list; a nil entry means direct")
	}
	return proxies, err
}

// targetFor returns where a request for u goes.
func (s *settings) targetFor(u *url.URL, proxies []*url.URL, http1Only bool) (route.Target, error) {
	target, err := s.dialer.Target(u, proxies, http1Only)
	if _, required := s.http1Hosts.Get(target.Address); required && err == nil {
		return s.dialer.Target(u, proxies, true)
	}
	return target, err
}

// fallBackToHTTP1 changes target, and those of later requests to its host, to
// use HTTP/1, if Protocols allows that.
func (s *settings) fallBackToHTTP1(u *url.URL, target *route.Target) {
	next, err := s.dialer.Target(u, target.Proxies, true)
	if !s.dialer.Protocols.HTTP1() || err != nil {
		return
	}
	s.http1Hosts.Put(target.Address, struct{}{})
	next.OwnLogin = target.OwnLogin
	*target = next
}

// complete adds to a request what the transport needs.
func (s *settings) complete(head *codec.Request) {
	if head.Decodable {
		head.AcceptEncoding = s.acceptEncoding
	}
	head.Close = head.Close || s.singleUse && !head.Upgrade
}

func (t *Transport) http1Config() h1.Config {
	return h1.Config{
		ReadBufferSize: positiveOr(t.ReadBufferSize, defaultReadBuffer),
		MaxHeadBytes:   t.maxHeadBytes(),
	}
}

func (t *Transport) http2Config() h2.Config {
	h2Config := t.http2()
	return h2.Config{
		MaxHeadBytes:     t.maxHeadBytes(),
		DecoderTableSize: withinOr(h2Config.MaxDecoderHeaderTableSize, 1, 4<<20, defaultHeaderTable),
		EncoderTableSize: withinOr(h2Config.MaxEncoderHeaderTableSize, 1, 4<<20, defaultHeaderTable),
		MaxReadFrameSize: withinOr(h2Config.MaxReadFrameSize, 16<<10, 1<<24-1, defaultFrameSize),
		ConnWindow:       withinOr(h2Config.MaxReceiveBufferPerConnection, 64<<10-1, 1<<31-1, 0),
		StreamWindow:     withinOr(h2Config.MaxReceiveBufferPerStream, 1, 1<<31-1, 0),
		PingInterval:     h2Config.SendPingTimeout,
		PingTimeout:      positiveOr(h2Config.PingTimeout, defaultPingTimeout),
		WriteByteTimeout: h2Config.WriteByteTimeout,
		ShortWrites:      t.BodyIdleTimeout > 0,
		CountError:       h2Config.CountError,
	}
}
