//go:build linux

package main

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	quichttp "github.com/quic-go/quic-go/http3"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/testkit"
)

// The IPs at which the servers answer, each by its own kind of link.
const (
	loopback  = "127.0.0.1"
	cleanLink = "192.0.2.2"
	lossyLink = "192.0.2.3"
	ownIP     = "192.0.2.1"
	port      = "8443"

	oneWayDelay = 10 * time.Millisecond
	lossPercent = 2 // in each direction
)

var content = make([]byte, 1<<20)

func serve() {
	startLink()
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		size, _ := strconv.Atoi(r.URL.Path[1:])
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("Content-Length", strconv.Itoa(size))
		w.Write(content[:size])
	})
	for _, ip := range []string{loopback, ownIP} {
		config := &tls.Config{Certificates: []tls.Certificate{testkit.ServerCert}}
		tcp, err := net.Listen("tcp", ip+":"+port)
		check(err)
		udp, err := net.ListenPacket("udp", ip+":"+port)
		check(err)
		go (&http.Server{Handler: handler, TLSConfig: config.Clone(), ErrorLog: log.New(io.Discard, "", 0)}).ServeTLS(tcp, "", "")
		go (&quichttp.Server{Handler: handler, TLSConfig: config}).Serve(udp)
	}
	fmt.Println("ready")
	select {}
}

// startLink makes a TUN device that hands each IP packet back with its addresses
// swapped, late and perhaps not at all. TCP and UDP thus meet the same link, below the kernel's TCP.
func startLink() {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	check(err)
	request, err := unix.NewIfreq("sim0")
	check(err)
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	check(unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
	for _, args := range []string{"link set lo up", "address add " + ownIP + "/24 dev sim0", "link set dev sim0 up txqueuelen 10000"} {
		check(exec.Command("ip", strings.Fields(args)...).Run())
	}
	device := os.NewFile(uintptr(fd), "sim0")

	type packet struct {
		bytes []byte
		due   time.Time
	}
	inFlight := make(chan packet, 10_000)
	go func() {
		for p := range inFlight {
			time.Sleep(time.Until(p.due))
			device.Write(p.bytes)
		}
	}()
	go func() {
		lossy := net.ParseIP(lossyLink)
		b := make([]byte, 2048)
		for {
			n, err := device.Read(b)
			check(err)
			source, destination := b[12:16], b[16:20]
			if b[0]>>4 != 4 || lossy.Equal(destination) && rand.IntN(100) < lossPercent {
				continue
			}
			// The swap leaves every checksum right.
			inFlight <- packet{slices.Concat(b[:12], destination, source, b[20:n]), time.Now().Add(oneWayDelay)}
		}
	}()
}
