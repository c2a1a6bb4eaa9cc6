package main

import (
	"context"
	"net/http"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/load"
)

// An alarm is a timerfd in Go's network poller, so an arrival wakes its caller
// as a request on a socket would. Its system calls cannot block and are made
// raw, which spares the scheduler from waking its monitor thread for them.
type alarm struct {
	fd   uintptr
	file *os.File
	conn syscall.RawConn
}

func newAlarm() (load.Alarm, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("timerfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "alarm")
	conn, err := file.SyscallConn()
	return &alarm{uintptr(fd), file, conn}, err
}

func (a *alarm) Set(d time.Duration) {
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(max(int64(d), 1))} // zero would disarm it
	_, _, errno := unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, a.fd, 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0)
	if errno != 0 {
		panic(errno) // only for invalid arguments
	}
}

func (a *alarm) Listen(ring func()) {
	a.conn.Read(func(fd uintptr) (done bool) {
		var expirations uint64
		_, _, errno := unix.RawSyscall(unix.SYS_READ, fd, uintptr(unsafe.Pointer(&expirations)), unsafe.Sizeof(expirations))
		if errno == 0 {
			ring()
		}
		return false
	})
}

func (a *alarm) Close() { a.file.Close() }

// generatorRound measures the open loop with no client: what it costs is part
// of every client's figure.
func generatorRound(ctx context.Context, j *job) (load.Result, error) {
	return load.Run(ctx, j.plan, load.Client{
		NewCall: func() load.Call { return func(uint64) (int, error) { return http.StatusOK, nil } },
		Opened:  func() int64 { return 0 },
		Close:   func() {},
	}), nil
}
