//go:build unix && !aix && !sluice_portable && race

package socket

import "syscall"

// The race detector learns that a request comes before its handler, and the
// handler before its response, only from syscall.Read and syscall.Write. The
// empty calls here tell it so.

func receive(fd uintptr, p []byte, flags int) (int, error) {
	n, _, err := syscall.Recvfrom(int(fd), p, flags)
	if err == nil {
		syscall.Read(int(fd), nil)
	}
	return n, err
}

func send(fd uintptr, p []byte, flags int) (int, error) {
	syscall.Write(-1, nil)
	return syscall.SendmsgN(int(fd), p, nil, nil, flags)
}
