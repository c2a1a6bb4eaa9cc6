//go:build linux

// Command bench compares sluice's HTTP/3 with quic-go's transport and sluice's HTTP/2.
//
// It runs in a network namespace of its own, and needs the ip command and /dev/net/tun.
// The servers and the simulated link are in a second process, so the CPU time is the client's.
package main

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	quichttp "github.com/quic-go/quic-go/http3"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/http3"
	"github.com/sluice/sluice/internal/load"
)

var (
	only   = flag.String("run", "", "a regular expression that chooses rows")
	rounds = flag.Int("rounds", 3, "how often each client runs each row; the median of each column is shown")
	length = flag.Duration("time", time.Second, "the length of a round")
)

const roleVariable = "SLUICE_BENCH_ROLE"

// A row is a workload on a link.
type row struct {
	name             string
	ip               string
	callers          int
	upload, download int
}

var rows = []row{
	{"loopback/get", loopback, 16, 0, 100},
	{"loopback/post", loopback, 16, 1 << 10, 100},
	{"loopback/1MB", loopback, 1, 0, 1 << 20},
	{"clean/1KB", cleanLink, 16, 0, 1 << 10},
	{"lossy/1KB", lossyLink, 16, 0, 1 << 10},
	{"clean/1MB", cleanLink, 1, 0, 1 << 20},
	{"lossy/1MB", lossyLink, 1, 0, 1 << 20},
}

// A peer is a client under test.
type peer struct {
	name  string
	major int
	make  func(host string) transport
}

type transport interface {
	http.RoundTripper
	io.Closer
}

// The other process makes up its certificate.
var clientTLS = &tls.Config{InsecureSkipVerify: true}

func newSluice() *sluice.Transport {
	return &sluice.Transport{TLSClientConfig: clientTLS, ForceAttemptHTTP2: true}
}

var peers = []peer{
	{"sluice HTTP/3", 3, func(host string) transport {
		t := newSluice()
		http3.Enable(t, http3.Options{Known: []string{host}})
		return t
	}},
	{"quic-go", 3, func(string) transport { return &quichttp.Transport{TLSClientConfig: clientTLS} }},
	{"sluice HTTP/2", 2, func(string) transport { return newSluice() }},
}

func main() {
	flag.Parse()
	switch os.Getenv(roleVariable) {
	case "server":
		serve()
	case "client":
		compare()
	default:
		client := self("client")
		client.Stdout = os.Stdout
		client.SysProcAttr.Cloneflags = syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET
		client.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
		check(client.Run())
	}
}

func self(role string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func compare() {
	chosen, err := regexp.Compile(*only)
	check(err)
	server := self("server")
	ready, err := server.StdoutPipe()
	check(err)
	check(server.Start())
	defer server.Process.Kill()
	_, err = bufio.NewReader(ready).ReadString('\n')
	check(err)

	fmt.Println("| Row | Client | CPU µs/request | Requests/s | p50 ms | p99 ms | % on its protocol |\n| --- | --- | --- | --- | --- | --- | --- |")
	for _, r := range rows {
		if !chosen.MatchString(r.name) {
			continue
		}
		results := make([][]result, len(peers))
		for range *rounds {
			for i, p := range peers {
				results[i] = append(results[i], measure(r, p))
			}
		}
		for i, p := range peers {
			fmt.Printf("| %s | %s |", r.name, p.name)
			for column := range len(result{}) {
				slices.SortFunc(results[i], func(a, b result) int { return cmp.Compare(a[column], b[column]) })
				fmt.Printf(" %.1f |", results[i][*rounds/2][column])
			}
			fmt.Println()
		}
	}
}

// A result has the table's numbers, in its order.
type result [5]float64

func measure(r row, p peer) result {
	host := r.ip + ":" + port
	t := p.make(host)
	defer t.Close()
	url := fmt.Sprintf("https://%s/%d", host, r.download)
	for giveUp := time.Now().Add(time.Minute); (row{}).fetch(t, "https://"+host+"/0") != p.major; {
		if time.Now().After(giveUp) {
			log.Fatalf("%s never spoke HTTP/%d", p.name, p.major)
		}
	}
	r.fetch(t, url)

	var callers sync.WaitGroup
	var asWanted atomic.Int64
	latencies := make([][]time.Duration, r.callers)
	start := time.Now()
	cpu := load.ProcessCPU()
	for i := range latencies {
		callers.Go(func() {
			for began := start; began.Sub(start) < *length; began = time.Now() {
				if r.fetch(t, url) == p.major {
					asWanted.Add(1)
				}
				latencies[i] = append(latencies[i], time.Since(began))
			}
		})
	}
	callers.Wait()
	cpu = load.ProcessCPU() - cpu
	took := time.Since(start)
	all := slices.Concat(latencies...)
	slices.Sort(all)
	n := float64(len(all))
	percentile := func(p int) float64 { return all[len(all)*p/100].Seconds() * 1e3 }
	return result{cpu.Seconds() * 1e6 / n, n / took.Seconds(), percentile(50), percentile(99), 100 * float64(asWanted.Load()) / n}
}

// fetch makes one request, and returns the major version of its protocol.
func (r row) fetch(t transport, url string) int {
	method := http.MethodGet
	var body io.Reader
	if r.upload > 0 {
		method = http.MethodPost
		body = bytes.NewReader(content[:r.upload])
	}
	req, err := http.NewRequest(method, url, body)
	check(err)
	resp, err := t.RoundTrip(req)
	check(err)
	defer resp.Body.Close()
	n, err := io.Copy(io.Discard, resp.Body)
	check(err)
	if n != int64(r.download) {
		log.Fatalf("got %d of %d bytes", n, r.download)
	}
	return resp.ProtoMajor
}
