package exchange_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// details is what a test can predict of a sluice.Error.
type details struct {
	Phase          sluice.Phase
	Peer, Protocol string
	Reused, Unsent bool
	Attempts       int
}

func detailsOf(t *testing.T, err error) details {
	t.Helper()
	e := AssertErrorType[*sluice.Error](t, err)
	d := details{Phase: e.Phase, Protocol: e.Protocol, Reused: e.Reused, Attempts: e.Attempts, Unsent: sluice.Unsent(err)}
	if e.RemoteAddr != nil {
		d.Peer = e.RemoteAddr.String()
	}
	return d
}

type stalledResolver struct{}

func (stalledResolver) LookupNetIP(ctx context.Context, _, _ string) ([]netip.Addr, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestDeadlineNamesItsPhase(t *testing.T) {
	const peer = IPA + ":8000"
	for phase, tc := range map[sluice.Phase]struct {
		stall func(*SimNet, *http.Request)
		want  details // with any protocol for the mode's
	}{
		sluice.PhaseQueue: {func(n *SimNet, _ *http.Request) {
			n.Transport.MaxConnsPerHost = 1
			n.Start("a")
		}, details{Unsent: true}},
		sluice.PhaseDNS:     {func(n *SimNet, _ *http.Request) { n.Transport.Resolver = stalledResolver{} }, details{Unsent: true}},
		sluice.PhaseConnect: {func(n *SimNet, _ *http.Request) { n.SetFault(IPA, SimSilent) }, details{Peer: peer, Unsent: true}},
		sluice.PhaseProxy: {func(n *SimNet, _ *http.Request) {
			n.Transport.Proxy = http.ProxyURL(Must(url.Parse("http://user:secret@proxy.test:3128")))
			n.SetFault(IPA, SimMute)
		}, details{Peer: IPA + ":3128", Unsent: true}},
		sluice.PhaseTLS: {func(n *SimNet, _ *http.Request) { n.SetFault(IPA, SimMute) }, details{Peer: peer, Unsent: true}},
		sluice.PhaseWrite: {func(_ *SimNet, req *http.Request) {
			req.Method = http.MethodPost
			req.Body, _ = io.Pipe()
		}, details{Peer: peer, Protocol: "any"}},
		sluice.PhaseWait: {func(n *SimNet, _ *http.Request) { n.Get("a") }, details{Peer: peer, Protocol: "any", Reused: true}},
	} {
		t.Run(string(phase), func(t *testing.T) {
			EachSimWith(t, SimStreamLimit(1), func(t *testing.T, n *SimNet) {
				n.Transport.DetailedErrors = true
				ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
				defer cancel()
				req := NewRequest(t, "GET", n.URL("a")+"/?key=secret", nil).WithContext(ctx)
				req.Header.Set("Authorization", "secret")
				tc.stall(n, req)
				call := n.Launch(req)
				err := call.Result()
				defer close(call.Released)

				want := tc.want
				want.Phase = phase
				want.Attempts = 1
				if want.Protocol != "" {
					want.Protocol = n.Mode.Proto()
				}
				AssertEqual(t, "details", detailsOf(t, err), want)
				AssertErrorIs(t, err, context.DeadlineExceeded)
				AssertEqual(t, "Timeout", err.(net.Error).Timeout(), true)
				for _, part := range []string{string(phase), n.URL("a"), want.Peer, want.Protocol, "attempt 1", "after 300ms"} {
					AssertErrorText(t, err, part)
				}
				AssertEqual(t, "shows a secret", strings.Contains(err.Error(), "secret"), false)
			}, HTTPS1, H2)
		})
	}
}

func TestRequestsThatShareADialNameItsPhase(t *testing.T) {
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.Transport.DetailedErrors = true
		n.SetFault(IPA, SimMute)
		calls := n.StartMany("a", 2)
		calls[1].Abandon()
		AssertEqual(t, "phase", detailsOf(t, calls[1].Result()).Phase, sluice.PhaseTLS)
	}, H2)
}

func TestDetailedErrorsKeepTheirCause(t *testing.T) {
	f := NewFixture(t, HTTPS1, ReplyOK)
	f.Transport.DetailedErrors = true
	f.Transport.TLSClientConfig = nil

	err := RoundTripError(t, f.Transport, NewRequest(t, "GET", f.URL, nil))
	AssertErrorType[*tls.CertificateVerificationError](t, errors.Unwrap(err))
	AssertEqual(t, "bad certificate", detailsOf(t, err), details{Phase: "tls", Peer: f.Server.Listener.Addr().String(), Attempts: 1, Unsent: true})

	refusing := RefusingAddr(t)
	err = RoundTripError(t, f.Transport, NewRequest(t, "GET", "http://"+refusing, nil))
	AssertErrorType[*net.OpError](t, errors.Unwrap(err))
	AssertEqual(t, "refused", detailsOf(t, err), details{Phase: "connect", Peer: refusing, Attempts: 1, Unsent: true})

	err = RoundTripError(t, f.Transport, &http.Request{URL: &url.URL{Scheme: "gopher", Host: "one\nline"}, Header: http.Header{}})
	AssertEqual(t, "invalid", detailsOf(t, err), details{Phase: "queue", Unsent: true})
	AssertEqual(t, "lines", strings.Count(err.Error(), "\n"), 0)
}

func TestDetailedErrorOfABodyCountsAttempts(t *testing.T) {
	EachMedium(t, Bubbles, func(t *testing.T, m Medium) {
		partial := Say(WireOK[:len(WireOK)-1])
		if m.IsHTTP2() {
			partial = SendOK("content-length", "2")
		}
		p := StartPeer(t, m, PeerScript{ServeOne, TakeRequest, HangUp}, PeerScript{TakeRequest, partial, HangUp})
		p.Transport.DetailedErrors = true
		p.WantHonest("/warm")
		err := p.Do(p.Request(http.MethodGet, "/", nil)).Err
		AssertErrorIs(t, err, io.ErrUnexpectedEOF)
		AssertEqual(t, "details", detailsOf(t, err), details{Phase: "body", Peer: "example.test:8000", Protocol: m.Proto(), Attempts: 2})
	})
}
