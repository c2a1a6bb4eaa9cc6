//go:build (amd64 || arm64) && !race && !sluice_portable

package socket

import (
	"syscall"
	"unsafe"
)

// These calls never block, so they need not tell the scheduler, which would
// wake its monitor thread.

func receive(fd uintptr, p []byte, flags int) (int, error) {
	return transferRaw(syscall.SYS_RECVFROM, fd, p, flags)
}

func send(fd uintptr, p []byte, flags int) (int, error) {
	return transferRaw(syscall.SYS_SENDTO, fd, p, flags|syscall.MSG_NOSIGNAL)
}

func transferRaw(trap, fd uintptr, p []byte, flags int) (int, error) {
	n, _, errno := syscall.RawSyscall6(trap, fd, uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), uintptr(flags), 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
