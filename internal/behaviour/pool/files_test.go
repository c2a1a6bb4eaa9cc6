//go:build unix

package pool_test

import (
	"syscall"
	"testing"

	. "github.com/sluice/sluice/internal/testkit"
)

func TestIdleConnsStayWellBelowTheFileLimit(t *testing.T) {
	var before syscall.Rlimit
	MustEqual(t, "Getrlimit", syscall.Getrlimit(syscall.RLIMIT_NOFILE, &before), nil)
	MustEqual(t, "Setrlimit", syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 200, Max: before.Max}), nil)
	defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &before)
	EachSim(t, func(t *testing.T, n *SimNet) {
		n.FinishAll(n.StartMany("a", 100))
		MustEqual(t, "open connections", len(n.Open()), 50)
	}, H1)
}
