package socket

import (
	"syscall"
	"unsafe"
)

// unsent returns how many written bytes the peer has not acknowledged.
func unsent(fd uintptr) int {
	var n int32
	syscall.Syscall(syscall.SYS_IOCTL, fd, syscall.TIOCOUTQ, uintptr(unsafe.Pointer(&n)))
	return int(n)
}
