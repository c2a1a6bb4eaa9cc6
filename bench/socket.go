package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// socketRound is the floor for HTTP/1 on net.Conn: each caller owns a
// connection, writes prepared bytes and parses nothing. It has no pool and no
// deadline for each request.
func socketRound(ctx context.Context, j *job) (load.Result, error) {
	return roundOnSockets(ctx, j, func(c *socketCaller) load.Call { return c.call })
}

func tripperRound(ctx context.Context, j *job) (load.Result, error) {
	return roundOnSockets(ctx, j, (*socketCaller).callThroughClient)
}

func roundOnSockets(ctx context.Context, j *job, callOf func(*socketCaller) load.Call) (load.Result, error) {
	target, err := url.Parse(j.request.URLs[0])
	if err != nil {
		return load.Result{}, err
	}
	var (
		mu    sync.Mutex
		conns []net.Conn
	)
	tlsConfig := j.rig.cert.ClientConfig()
	dial := func() (net.Conn, error) {
		conn, err := net.Dial("tcp", target.Host)
		if err != nil {
			return nil, err
		}
		conn.SetDeadline(time.Now().Add(j.plan.Warmup + j.plan.Duration + deadline))
		mu.Lock()
		defer mu.Unlock()
		conns = append(conns, conn)
		if j.protocol == h1s {
			return tls.Client(conn, tlsConfig), nil
		}
		return conn, nil
	}
	return load.Run(ctx, j.plan, load.Client{
		NewCall: func() load.Call { return callOf(newSocketCaller(j.request, target, dial)) },
		Opened:  func() int64 { return int64(len(conns)) },
		Close: func() {
			for _, conn := range conns {
				conn.Close()
			}
		},
	}), nil
}

type socketCaller struct {
	*load.Request
	dial    func() (net.Conn, error)
	conn    net.Conn
	message []byte // the whole request,
	idSlots []int  // and where in it the ID goes
	buffer  []byte
}

func newSocketCaller(r *load.Request, target *url.URL, dial func() (net.Conn, error)) *socketCaller {
	c := &socketCaller{Request: r, dial: dial, buffer: r.NewBuffer()}
	var message bytes.Buffer
	endWithID := func(text string) {
		message.WriteString(text)
		c.idSlots = append(c.idSlots, message.Len())
		message.Write(make([]byte, load.IDLength))
	}
	endWithID(r.Method + " " + target.Path)
	fmt.Fprintf(&message, " HTTP/1.1\r\nHost: %s\r\nAccept-Encoding: gzip\r\n", target.Host)
	r.Header.Write(&message)
	if r.SendID {
		endWithID(load.IDHeader + ": ")
		message.WriteString("\r\n")
	}
	if len(r.Body) > 0 {
		fmt.Fprintf(&message, "Content-Length: %d\r\n", len(r.Body))
	}
	fmt.Fprintf(&message, "\r\n%s", r.Body)
	c.message = message.Bytes()
	return c
}

// exchange sends the message, and returns the response's head and the start of its body.
func (c *socketCaller) exchange() (head, body []byte, err error) {
	if c.conn == nil {
		c.conn, err = c.dial()
		if err != nil {
			return nil, nil, err
		}
	}
	if _, err := c.conn.Write(c.message); err != nil {
		return nil, nil, err
	}
	n, err := c.conn.Read(c.buffer)
	if err != nil {
		return nil, nil, err
	}
	// Both servers write a head in one piece.
	head, body, whole := bytes.Cut(c.buffer[:n], []byte("\r\n\r\n"))
	if !whole || !bytes.HasPrefix(head, []byte("HTTP/1.1 200 ")) {
		return nil, nil, errors.New("response does not start with the whole head of a 200")
	}
	return head, body, nil
}

func (c *socketCaller) call(seq uint64) (status int, err error) {
	var id []byte
	for _, slot := range c.idSlots {
		id = load.AppendID(c.message[slot:slot], seq)
	}
	head, body, err := c.exchange()
	if err != nil {
		return 0, err
	}
	var n int
	if c.SendID && !bytes.Contains(head, id) {
		return 0, load.ErrWrongID
	}
	var checker load.Checker
	for left := c.ReplySize; ; body = c.buffer[:n] {
		if _, err := checker.Write(body); err != nil {
			return 0, err
		}
		if left -= len(body); left <= 0 {
			return http.StatusOK, checker.End(c.ReplySize)
		}
		n, err = c.conn.Read(c.buffer)
		if err != nil {
			return 0, err
		}
	}
}
