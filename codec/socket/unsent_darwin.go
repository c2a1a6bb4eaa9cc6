package socket

import "syscall"

// unsent returns how many written bytes the peer has not acknowledged.
func unsent(fd uintptr) int {
	n, _ := syscall.GetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_NWRITE)
	return n
}
