//go:build unix

package socket

import "syscall"

// restoreNonblocking comes before package net's own calls on the socket. The
// caller's File().Fd() makes a socket blocking, and Close cannot then end them.
func (c *Conn) restoreNonblocking() {
	if isNetSocket(c.innermost()) {
		c.control(func(fd uintptr) { syscall.SetNonblock(int(fd), true) })
	}
}
