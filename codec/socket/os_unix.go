//go:build unix

package socket

import (
	"errors"
	"syscall"

	"github.com/sluice/sluice/codec"
)

// peerIsGone reports whether a write's error says that the peer has closed.
func peerIsGone(err error) bool { return codec.IsReset(err) || errors.Is(err, syscall.EPIPE) }

// restoreNonblocking comes before package net's own calls on the socket. The
// caller's File().Fd() makes a socket blocking, and Close cannot then end them.
func (c *Conn) restoreNonblocking() {
	if isNetSocket(c.innermost()) {
		c.control(func(fd uintptr) { syscall.SetNonblock(int(fd), true) })
	}
}
