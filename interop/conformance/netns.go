//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"
	"unsafe"
)

// insideArg marks a run of this program as the first step in a new namespace.
const insideArg = "-inside-namespace"

// isolated returns a command that runs argv in a network namespace of its own,
// with loopback only. When ctx ends, its whole process group is killed.
func isolated(ctx context.Context, argv ...string) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	flags := "-n"
	if os.Geteuid() != 0 {
		flags = "-rn"
	}
	cmd := exec.CommandContext(ctx, "unshare", append([]string{flags, self, insideArg}, argv...)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second
	return cmd, nil
}

// checkIsolation reports an error if this machine cannot make namespaces.
func checkIsolation(ctx context.Context) error {
	cmd, err := isolated(ctx, "/bin/sh", "-c", ":")
	if err != nil {
		return err
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot make a network namespace: %w\n%s", err, out)
	}
	return nil
}

// enterNamespace brings loopback up and replaces this process with argv.
func enterNamespace(argv []string) error {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_DGRAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	ifreq := struct {
		name  [syscall.IFNAMSIZ]byte
		flags uint16
		_     [22]byte
	}{flags: syscall.IFF_UP}
	copy(ifreq.name[:], "lo")
	_, _, errno := syscall.Syscall(syscall.SYS_IOCTL, uintptr(fd), syscall.SIOCSIFFLAGS, uintptr(unsafe.Pointer(&ifreq)))
	if errno != 0 {
		return fmt.Errorf("bringing loopback up: %w", errno)
	}
	return syscall.Exec(argv[0], argv, os.Environ())
}
