package load

import (
	"syscall"
	"time"
)

// ProcessCPU returns the user and kernel time that this process has used.
func ProcessCPU() time.Duration {
	self, _ := syscall.GetCurrentProcess() // a constant
	var created, exited, kernel, user syscall.Filetime
	if err := syscall.GetProcessTimes(self, &created, &exited, &kernel, &user); err != nil {
		panic(err) // only for invalid arguments
	}
	return span(kernel) + span(user)
}

// span reads t as a length of time; its Nanoseconds method reads it as a date.
func span(t syscall.Filetime) time.Duration {
	return (time.Duration(t.HighDateTime)<<32 | time.Duration(t.LowDateTime)) * 100
}
