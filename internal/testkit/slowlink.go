package testkit

import (
	"io"
	"net"
	"time"
)

// A Link is a slow network path with a deep queue, for use in a bubble.
type Link struct {
	Delay          time.Duration // each way
	BytesPerSecond int           // each way; 0 means no limit
}

// Wrap returns a connection that reaches far's other end over l.
func (l Link) Wrap(far net.Conn) net.Conn {
	client, near := MemPipe()
	go l.carry(far, near)
	go l.carry(near, far)
	return client
}

// carry copies one direction, and closes to when from has ended.
func (l Link) carry(to io.WriteCloser, from io.Reader) {
	type packet struct {
		data []byte
		due  time.Time
	}
	queue := make(chan packet, 4096)
	go func() {
		defer to.Close()
		for p := range queue {
			time.Sleep(time.Until(p.due))
			to.Write(p.data)
		}
	}()
	defer close(queue)
	buf := make([]byte, 16<<10)
	var busyUntil time.Time
	for {
		n, err := from.Read(buf)
		if now := time.Now(); busyUntil.Before(now) {
			busyUntil = now
		}
		if l.BytesPerSecond > 0 {
			busyUntil = busyUntil.Add(time.Duration(n) * time.Second / time.Duration(l.BytesPerSecond))
		}
		queue <- packet{data: append([]byte(nil), buf[:n]...), due: busyUntil.Add(l.Delay)}
		if err != nil {
			return
		}
	}
}
