package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sluice/sluice/internal/load"
)

func unavailable(w http.ResponseWriter, _ *http.Request) {
	w.WriteHeader(http.StatusServiceUnavailable)
}

// reset resets an HTTP/2 stream, and closes an HTTP/1 connection.
func reset(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func answerAfter(d time.Duration) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		select {
		case <-time.After(d):
		case <-r.Context().Done():
		}
	}
}

// A fleet is backends on one port of several loopback IPs, of which one can fall sick.
type fleet struct {
	server *http.Server
	ips    []netip.Addr
	port   string

	mu       sync.Mutex
	served   []int // POSTs, by backend
	sick     int   // -1 until one is
	sickness sickness
	since    time.Time
	visits   []time.Duration // of POSTs to the sick one
}

func startFleet(size int, protocol load.Protocol, cert load.Certificate) (*fleet, error) {
	pair, err := tls.X509KeyPair(cert.Cert, cert.Key)
	if err != nil {
		return nil, err
	}
	f := &fleet{port: "0", served: make([]int, size), sick: -1}
	f.server = &http.Server{Handler: f, ErrorLog: log.New(io.Discard, "", 0)}
	for i := range size {
		f.ips = append(f.ips, hostIP(1+i)) // the clients' own ports are on the first
	}
	for _, ip := range f.ips {
		listener, err := net.Listen("tcp", net.JoinHostPort(ip.String(), f.port))
		if err != nil {
			f.server.Close()
			return nil, err
		}
		_, f.port, _ = net.SplitHostPort(listener.Addr().String())
		if protocol == h2 {
			listener = tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{pair}, NextProtos: []string{"h2"}})
		}
		go f.server.Serve(listener)
	}
	return f, nil
}

func (f *fleet) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	io.Copy(io.Discard, r.Body)
	f.handlerFor(r)(w, r)
}

// handlerFor counts r, unless it is a health check. Those see the sickness too.
func (f *fleet) handlerFor(r *http.Request) http.HandlerFunc {
	local := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	backend := slices.Index(f.ips, local.AddrPort().Addr().Unmap())
	f.mu.Lock()
	defer f.mu.Unlock()
	at := time.Since(f.since)
	if r.Method == http.MethodPost {
		f.served[backend]++
		if backend == f.sick {
			f.visits = append(f.visits, at)
		}
	}
	if backend == f.sick && (f.sickness.lasts == 0 || at < f.sickness.lasts) {
		return f.sickness.handler
	}
	return answerAfter(8 * time.Millisecond)
}

func (f *fleet) sickenBusiest(s sickness) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.sick = slices.Index(f.served, slices.Max(f.served))
	f.sickness = s
	f.since = time.Now()
}

func (f *fleet) sickVisits() []time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.visits)
}

// haproxy checks each backend every second and watches real responses too. Its
// timeout is below the callers', so that it sees a hang for what it is.
const haproxyConfig = `
global
	maxconn 2000
defaults
	mode http
	timeout connect 1s
	timeout client 30s
	timeout server 450ms
	retries 2
	option redispatch
listen fleet
	bind fd@3
	balance leastconn
	http-reuse always
	option httpchk GET /healthz
	default-server check inter 1s fall 2 rise 2 observe layer7 error-limit 5 on-error mark-down %s
`

// startHAProxy returns the address of an haproxy that takes HTTP/1 and speaks protocol to f.
func startHAProxy(ctx context.Context, f *fleet, protocol load.Protocol) (addr string, stop func(), err error) {
	path, err := exec.LookPath("haproxy")
	if err != nil {
		path, err = exec.LookPath("/usr/sbin/haproxy") // not on an ordinary user's PATH
	}
	if err != nil {
		return "", nil, errors.New("haproxy is missing: run `apt-get install haproxy`")
	}
	options := ""
	if protocol == h2 {
		options = "ssl verify none alpn h2 check-alpn h2"
	}
	config := fmt.Appendf(nil, haproxyConfig, options)
	for i, ip := range f.ips {
		config = fmt.Appendf(config, "\tserver s%d %s:%s\n", i, ip, f.port)
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return "", nil, err
	}
	defer listener.Close()
	socket, err := listener.File()
	if err != nil {
		return "", nil, err
	}
	defer socket.Close()

	cmd := exec.CommandContext(ctx, path, "-db", "-q", "-f", "/dev/stdin")
	cmd.Stdin = bytes.NewReader(config)
	cmd.Stderr = os.Stderr
	cmd.ExtraFiles = []*os.File{socket}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return "", nil, err
	}
	stop = func() {
		cmd.Process.Kill()
		cmd.Wait()
	}
	addr = listener.Addr().String()
	// The socket holds this request until haproxy has started.
	resp, err := (&http.Client{Timeout: deadline}).Head(h1.Origin(addr))
	if err != nil {
		stop()
		return "", nil, fmt.Errorf("haproxy did not start: %w", err)
	}
	return addr, stop, resp.Body.Close()
}
