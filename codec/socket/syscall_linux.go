//go:build (amd64 || arm64) && !race && !sluice_portable

package socket

import (
	"syscall"
	"unsafe"
)

// These calls never block, so they need not tell the scheduler. That also
// hides them from the race detector, which learns of ordering through I/O.

func receive(fd uintptr, p []byte) (int, error) {
	return transferRaw(syscall.SYS_RECVFROM, fd, p, 0)
}

func send(fd uintptr, p []byte) (int, error) {
	return transferRaw(syscall.SYS_SENDTO, fd, p, syscall.MSG_NOSIGNAL)
}

func transferRaw(trap, fd uintptr, p []byte, flags uintptr) (int, error) {
	n, _, errno := syscall.RawSyscall6(trap, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
