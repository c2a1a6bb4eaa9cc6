//go:build linux

package recipes

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/testkit"
)

// isolatedEnv marks the run of the tests that is inside the namespace.
const isolatedEnv = "SLUICE_RECIPES_ISOLATED"

func TestMain(m *testing.M) {
	if os.Getenv(isolatedEnv) == "" {
		log.Fatalf("cannot make a network namespace: %v", restartIsolated())
	}
	if err := raiseLoopback(); err != nil {
		log.Fatalf("bringing loopback up: %v", err)
	}
	testkit.Main(m)
}

// restartIsolated replaces this process with one in a new network namespace.
// That gets none of the user's proxies, credentials or SDK settings.
func restartIsolated() error {
	unshare, err := exec.LookPath("unshare")
	if err != nil {
		return err
	}
	flags := "-n"
	if os.Geteuid() != 0 {
		flags = "-rn"
	}
	env := []string{isolatedEnv + "=1"}
	for _, name := range []string{"PATH", "TMPDIR", "GODEBUG", "GORACE"} {
		env = append(env, fmt.Sprintf("%s=%s", name, os.Getenv(name)))
	}
	return syscall.Exec(unshare, append([]string{unshare, flags}, os.Args...), env)
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	loopback, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	loopback.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, loopback)
}
