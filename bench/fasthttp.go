package main

import (
	"bytes"
	"context"
	"net"
	"sync/atomic"

	"github.com/valyala/fasthttp"

	"github.com/sluice/sluice/internal/load"
)

// fasthttpRound uses fasthttp's own API, reusing its request and response.
func fasthttpRound(ctx context.Context, j *job) (load.Result, error) {
	var opened atomic.Int64
	client := &fasthttp.Client{
		TLSConfig:       j.rig.cert.ClientConfig(),
		MaxConnsPerHost: nginxConnections,
		Dial: func(addr string) (net.Conn, error) {
			opened.Add(1)
			return net.Dial("tcp", addr)
		},
	}
	newCall := func() load.Call {
		c := &fasthttpCaller{job: j, client: client}
		for name, values := range j.request.Header {
			c.fields = append(c.fields, [2]string{name, values[0]})
		}
		return c.call
	}
	return load.Run(ctx, j.plan, load.Client{NewCall: newCall, Opened: opened.Load, Close: client.CloseIdleConnections}), nil
}

type fasthttpCaller struct {
	*job
	client       *fasthttp.Client
	fields       [][2]string
	req          fasthttp.Request
	resp         fasthttp.Response
	url, decoded []byte
}

func (c *fasthttpCaller) call(seq uint64) (status int, err error) {
	c.url = load.AppendID(append(c.url[:0], c.request.URL(seq)...), seq)
	id := c.url[len(c.url)-load.IDLength:]
	c.req.Reset()
	c.req.SetRequestURIBytes(c.url)
	c.req.Header.SetMethod(c.request.Method)
	c.req.Header.Set("Accept-Encoding", "gzip")
	for _, field := range c.fields {
		c.req.Header.Set(field[0], field[1])
	}
	if c.request.SendID {
		c.req.Header.SetBytesV(load.IDHeader, id)
	}
	c.req.SetBodyRaw(c.request.Body)
	if c.request.Timeout > 0 {
		c.req.SetTimeout(c.request.Timeout)
	}
	if err := c.client.Do(&c.req, &c.resp); err != nil {
		return 0, err
	}

	if err := load.RequireOK(c.resp.StatusCode()); err != nil {
		return 0, err
	}
	if c.request.SendID && !bytes.Equal(c.resp.Header.Peek(load.IDHeader), id) {
		return 0, load.ErrWrongID
	}
	body := c.resp.Body()
	if string(c.resp.Header.ContentEncoding()) == "gzip" {
		c.decoded, err = fasthttp.AppendGunzipBytes(c.decoded[:0], body)
		if err != nil {
			return 0, err
		}
		body = c.decoded
	}
	var checker load.Checker
	if _, err := checker.Write(body); err != nil {
		return 0, err
	}
	return c.resp.StatusCode(), checker.End(c.reply)
}
