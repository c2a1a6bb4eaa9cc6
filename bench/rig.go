package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/sluice/sluice/internal/load"
)

// A rig is the servers and files of one run. Every server shares the last
// core; the client has the first one or two.
type rig struct {
	*options
	cores    []int
	dir      string
	cert     load.Certificate
	nginxBin string
	nginx    load.Addresses
	goServer load.Addresses
	relay    relayAddresses
	profile  profile
	cleanups []func()
}

func startRig(o *options) (*rig, error) {
	r := &rig{options: o}
	if err := r.start(); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *rig) start() (err error) {
	r.nginxBin, err = findNginx()
	if err != nil {
		return err
	}
	needsH2load := r.hasPeer(h2loadName) || slices.ContainsFunc(r.workloads, func(w workload) bool { return w.via == proxyProcess })
	if _, err := exec.LookPath("h2load"); err != nil && needsH2load {
		return errors.New("h2load is missing: run `apt-get install nghttp2-client`, or do without it in -peers and the proxy-process rows")
	}
	r.cores, err = allowedCores()
	if err != nil {
		return err
	}
	if len(r.cores) < 2 {
		return errors.New("two cores are needed: one for the client and one for the servers")
	}
	r.cleanups = append(r.cleanups, func() { pin(r.cores) })
	if err := shareFileLimit(); err != nil {
		return err
	}
	r.dir, err = os.MkdirTemp("", "sluice-bench-")
	if err != nil {
		return err
	}
	r.cleanups = append(r.cleanups, func() { os.RemoveAll(r.dir) })
	r.cert, err = load.NewCertificate()
	if err != nil {
		return err
	}

	onServerCore := r.onServerCore()
	if err := r.startNginx(onServerCore); err != nil {
		return err
	}
	var stop func()
	r.goServer, stop, err = load.Server.Start(r.cert, onServerCore...)
	if err != nil {
		return err
	}
	r.cleanups = append(r.cleanups, stop)
	targets := relayTargets{Proxied: r.nginx[h1s], Distant: []string{r.nginx[h1s], r.nginx[h2], r.goServer[h2]}}
	r.relay, stop, err = relayChild.Start(targets, onServerCore...)
	if err != nil {
		return err
	}
	r.cleanups = append(r.cleanups, stop)
	return nil
}

// onServerCore returns the command that runs another on the servers' core.
func (r *rig) onServerCore() []string {
	return []string{"taskset", "--cpu-list", strconv.Itoa(r.cores[len(r.cores)-1])}
}

func (r *rig) close() {
	for _, cleanup := range slices.Backward(r.cleanups) {
		cleanup()
	}
}

// useCores confines this process to the first core, or the first two.
func (r *rig) useCores(two bool) error {
	if two {
		return pin(r.cores[:2])
	}
	return pin(r.cores[:1])
}

// shareFileLimit lets nginx inherit the limit on open files that the Go runtime
// raised for this process. It is hidden from children unless set explicitly.
func shareFileLimit() error {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return err
	}
	if limit.Cur < nginxConnections {
		return fmt.Errorf("the limit on open files is %d; raise it to %d with ulimit -n", limit.Cur, nginxConnections)
	}
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
}

// payloadFile returns the name of a file of size bytes of the payload.
func (r *rig) payloadFile(size int) (string, error) {
	name := filepath.Join(r.dir, strconv.Itoa(size))
	if _, err := os.Stat(name); err == nil {
		return name, nil
	}
	file, err := os.Create(name)
	if err != nil {
		return "", err
	}
	// Sync, so that the kernel does not write it back during a round.
	return name, errors.Join(load.WritePayload(file, size), file.Sync(), file.Close())
}

// describe names the hardware, the software and the length of the run.
func (r *rig) describe() string {
	processor := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo")
	if m := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); m != nil {
		processor = string(m[1])
	}
	version, _ := exec.Command(r.nginxBin, "-v").CombinedOutput()
	return fmt.Sprintf("%s, %d cores, Linux, %s, %s; medians of %d rounds of %v.", processor, len(r.cores), runtime.Version(),
		strings.TrimSpace(strings.TrimPrefix(string(version), "nginx version:")), r.rounds, r.duration)
}
