//go:build linux

package interop

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice"
)

func TestLargeBodies(t *testing.T) {
	againstServers(t, serving, settings{}, func(t *testing.T, p peer) {
		c := p.client(t)
		must(t, c.getLarge())
		must(t, c.echo(largeFile))
	})
}

// Each kind of exchange must leave the connection fit for the next.
func TestExchangesShareAConnection(t *testing.T) {
	upload := largeFile[:300<<10]
	againstServers(t, serving, settings{}, func(t *testing.T, p peer) {
		c := p.client(t)
		c.transport.MaxConnsPerHost = 1
		must(t, c.getSmall())

		head, err := c.exchange(http.MethodHead, "/large.bin", nil, nil, http.StatusOK, nil)
		must(t, err)
		if head.ContentLength != int64(len(largeFile)) {
			t.Errorf("HEAD: ContentLength = %d, want %d", head.ContentLength, len(largeFile))
		}
		unchanged := http.Header{"If-Modified-Since": {head.Header.Get("Last-Modified")}}
		_, err = c.exchange(http.MethodGet, "/large.bin", unchanged, nil, http.StatusNotModified, nil)
		must(t, err)

		must(t, c.echo([]byte("small")))
		unknownLength := struct{ io.Reader }{bytes.NewReader(upload)}
		must(t, c.echoFrom(unknownLength, nil, upload))
		must(t, c.echoFrom(bytes.NewReader(upload), http.Header{"Expect": {"100-continue"}}, upload))
		must(t, c.getSmall())

		if got := c.totals(); got.Dials != 1 || got.Retries != 0 {
			t.Errorf("want one dial and no retry:\n%v", c.transport.Stats())
		}
	})
}

func TestAbandonedDownload(t *testing.T) {
	againstServers(t, serving, settings{}, func(t *testing.T, p peer) {
		c := p.client(t)
		for range 3 {
			res, err := c.Get(p.url + "/large.bin")
			must(t, err)
			_, err = io.CopyN(io.Discard, res.Body, 1000)
			must(t, errors.Join(err, res.Body.Close(), c.echo(smallFile)))
		}
		if p.HTTP2 && c.totals().Dials != 1 {
			t.Errorf("resetting a stream cost the connection:\n%v", c.transport.Stats())
		}
	})
}

func TestGzip(t *testing.T) {
	againstServers(t, compression, settings{}, func(t *testing.T, p peer) {
		res, err := p.client(t).get("/text.txt", textFile)
		must(t, err)
		if !res.Uncompressed {
			t.Error("the response was not compressed")
		}
	})
}

func TestClientCertificate(t *testing.T) {
	againstServers(t, clientCerts, settings{RequireClientCert: true}, func(t *testing.T, p peer) {
		known := p.client(t)
		known.transport.TLSClientConfig.Certificates = append(known.transport.TLSClientConfig.Certificates, site.clientCert)
		must(t, known.getSmall())
		must(t, known.echo(smallFile))

		// nginx refuses with a status, the others in the handshake.
		res, err := p.client(t).get("/small.bin", smallFile)
		if err == nil || errors.Is(err, context.DeadlineExceeded) || res != nil && res.StatusCode != http.StatusBadRequest {
			t.Errorf("without a certificate: error = %v, want a refusal", err)
		}
	})
}

// A POST is never sent twice, so these fail unless sluice heeds the server's
// notice that the connection is ending.
func TestServersRequestLimit(t *testing.T) {
	const limit, callers, rounds = 10, 8, 15
	againstServers(t, requestLimit, settings{MaxRequests: limit}, func(t *testing.T, p peer) {
		c := p.client(t)
		concurrently(t, 1, 3*limit, c.echo)
		concurrently(t, callers, rounds, c.echo)
		// Apache allows one request more than its setting.
		if least := uint64(3*limit+callers*rounds) / (limit + 1); c.totals().Dials < least {
			t.Errorf("the limit should have cost at least %d dials:\n%v", least, c.transport.Stats())
		}
	})
}

func TestServersStreamLimit(t *testing.T) {
	againstServers(t, streamLimit, settings{MaxStreams: 4}, func(t *testing.T, p peer) {
		c := p.client(t)
		c.transport.MaxConnsPerHost = 1
		concurrently(t, 16, 8, c.echo)
		if got := c.totals(); got.Dials != 1 {
			t.Errorf("want requests to queue for the one connection:\n%v", c.transport.Stats())
		}
	})
}

func TestServersIdleTimeout(t *testing.T) {
	againstServers(t, idleTimeout, settings{IdleSeconds: 1}, func(t *testing.T, p peer) {
		c := p.client(t)
		closes := make(chan sluice.CloseReason, 1)
		var first sync.Once
		c.transport.OnConnEvent = func(e sluice.ConnEvent) {
			if e.Kind == sluice.ConnClosed {
				first.Do(func() { closes <- e.Reason })
			}
		}
		must(t, c.getSmall())
		select {
		case reason := <-closes:
			if reason != sluice.CloseByServer && reason != sluice.CloseIdleTimeout {
				t.Errorf("the connection closed as %q", reason)
			}
		case <-time.After(watchdog):
			t.Fatalf("the connection is still pooled:\n%v", c.transport.Stats())
		}
		must(t, c.echo(smallFile))
	})
}

// Each caller keeps sending until a new configuration answers it, so its
// connection has by then been through the whole of a reload.
func TestGracefulReloadUnderLoad(t *testing.T) {
	const callers, warmUp, most = 8, 5, 100_000
	againstServers(t, reloading, settings{}, func(t *testing.T, p peer) {
		c := p.client(t)
		giveUp := time.Now().Add(watchdog)
		var warm sync.WaitGroup
		warm.Add(callers)
		finished := make(chan struct{})
		go func() {
			defer close(finished)
			concurrently(t, callers, 1, func([]byte) error {
				warmedUp := sync.OnceFunc(warm.Done)
				defer warmedUp()
				for n := 0; n < most && time.Now().Before(giveUp); n++ {
					res, err := c.get("/small.bin", smallFile)
					if err != nil || res.Header.Get("Generation") == "1" {
						return err
					}
					if n == warmUp {
						warmedUp()
					}
				}
				return errors.New("the new configuration never answered")
			})
		}()
		warm.Wait()
		p.reloadUntil(finished)
	})
}
