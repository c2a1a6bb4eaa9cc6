//go:build unix && !sluice_portable && !(linux && (amd64 || arm64) && !race)

package socket

import "syscall"

func receive(fd uintptr, p []byte) (int, error) { return syscall.Read(int(fd), p) }
func send(fd uintptr, p []byte) (int, error)    { return syscall.Write(int(fd), p) }
