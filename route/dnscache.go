package route

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/internal/bounded"
)

const maxCachedNames = 16 << 10

var errSlowDNS = errors.New("sluice: DNS has not answered yet, so its last answer is used")

// A DNSCache keeps look-ups for a while, and the last answer for as long as DNS
// is down. It is safe for concurrent use.
type DNSCache struct {
	ttl     time.Duration
	answers *bounded.Map[string, answer]

	mu      sync.Mutex
	running map[string]*lookup
}

type answer struct {
	ips []netip.Addr // never modified
	at  time.Time
}

// A lookup is shared by all who need its name while it runs.
type lookup struct {
	started time.Time
	cancel  context.CancelFunc
	done    chan struct{}
	ips     []netip.Addr
	err     error
}

// NewDNSCache returns an empty cache whose answers are fresh for ttl.
func NewDNSCache(ttl time.Duration) *DNSCache {
	return &DNSCache{ttl: ttl, answers: bounded.New[string, answer](maxCachedNames), running: map[string]*lookup{}}
}

// CancelLookups ends those that are running, if c is not nil.
func (c *DNSCache) CancelLookups() {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.running {
		l.cancel()
	}
}

// ipsOf resolves one of t's hosts, through the cache if there is one.
func (d *Dialer) ipsOf(ctx context.Context, t *Target, host string) ([]netip.Addr, error) {
	_, err := netip.ParseAddr(host)
	isIP := err == nil
	if d.DNSCache == nil || isIP {
		return d.resolve(ctx, host)
	}
	last, known := d.DNSCache.answers.Get(host)
	if known && time.Since(last.at) < d.DNSCache.ttl {
		return last.ips, nil
	}
	l := d.sharedLookup(ctx, host)
	var slow <-chan time.Time
	if known {
		// DNS that is down often says nothing for seconds.
		slow = time.After(time.Until(l.started.Add(AttemptDelay)))
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-slow:
		t.trackMishap(codec.PhaseDNS, nil, errSlowDNS)
		return last.ips, nil
	case <-l.done:
	}
	if l.err != nil && known && !isNotFound(l.err) {
		t.trackMishap(codec.PhaseDNS, nil, l.err)
		return last.ips, nil
	}
	return l.ips, l.err
}

// isNotFound tells an answer, that the name has gone, from DNS being down.
func isNotFound(err error) bool {
	dnsErr, ok := errors.AsType[*net.DNSError](err)
	return ok && dnsErr.IsNotFound
}

// sharedLookup returns the running look-up of host, which it starts if need be.
func (d *Dialer) sharedLookup(ctx context.Context, host string) *lookup {
	c := d.DNSCache
	host = strings.Clone(host) // or the cache would keep the whole URL
	c.mu.Lock()
	defer c.mu.Unlock()
	if l := c.running[host]; l != nil {
		return l
	}
	// It outlives the dial that starts it, and later dials join it, so it needs a timeout of its own.
	timeout := SetbackMemory
	if d.Net.Timeout > 0 {
		timeout = d.Net.Timeout
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	l := &lookup{started: time.Now(), cancel: cancel, done: make(chan struct{})}
	c.running[host] = l
	go func() {
		defer close(l.done)
		defer cancel()
		l.ips, l.err = d.resolve(ctx, host)
		if l.err == nil {
			c.answers.Put(host, answer{l.ips, time.Now()})
		} else if isNotFound(l.err) {
			c.answers.Delete(host)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.running, host)
	}()
	return l
}

// dialAfresh runs dial, and runs it again if the IPs that the cache has for t
// fail or stay silent and a new look-up finds others.
func (d *Dialer) dialAfresh(ctx context.Context, t *Target, dial func(context.Context) error) error {
	if d.DNSCache == nil {
		return dial(ctx)
	}
	host, _ := d.FirstHop(t)
	cached, known := d.DNSCache.answers.Get(host)
	if !known {
		return dial(ctx)
	}
	hasMoved := sync.OnceValue(func() bool {
		l := d.sharedLookup(ctx, host)
		select {
		case <-l.done:
			return slices.ContainsFunc(l.ips, func(ip netip.Addr) bool { return !slices.Contains(cached.ips, ip) })
		case <-ctx.Done():
			return false
		}
	})
	// Whoever gave t its routes looks up again by itself, and then finds the cache renewed.
	mayRepeat := t.Routes == nil

	first, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(AttemptDelay, func() {
		if t.isConnecting() && hasMoved() && mayRepeat && t.isConnecting() {
			cancel()
		}
	})
	err := dial(first)
	silence.Stop()
	if err != nil && ctx.Err() == nil && hasMoved() && mayRepeat {
		return dial(ctx)
	}
	return err
}

func (t *Target) isConnecting() bool {
	step := t.Tracker.Step()
	return step != nil && step.Phase == codec.PhaseConnect
}
