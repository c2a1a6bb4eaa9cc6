//go:build unix && !aix && !sluice_portable && !race && !(linux && (amd64 || arm64))

package socket

import "syscall"

func receive(fd uintptr, p []byte, flags int) (int, error) {
	n, _, err := syscall.Recvfrom(int(fd), p, flags)
	return n, err
}

func send(fd uintptr, p []byte, flags int) (int, error) {
	return syscall.SendmsgN(int(fd), p, nil, nil, flags)
}
