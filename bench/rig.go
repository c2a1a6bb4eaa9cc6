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
	if r.nginxBin, err = findNginx(); err != nil {
		return err
	}
	if _, err := exec.LookPath("h2load"); err != nil && r.hasPeer(h2loadName) {
		return errors.New("h2load is missing: run `apt-get install nghttp2-client`, or leave it out of -peers")
	}
	if r.cores, err = allowedCores(); err != nil {
		return err
	}
	if len(r.cores) < 2 {
		return errors.New("two cores are needed: one for the client and one for the servers")
	}
	r.cleanups = append(r.cleanups, func() { pin(r.cores) })
	if err := shareFileLimit(); err != nil {
		return err
	}
	if r.dir, err = os.MkdirTemp("", "sluice-bench-"); err != nil {
		return err
	}
	r.cleanups = append(r.cleanups, func() { os.RemoveAll(r.dir) })
	if r.cert, err = load.NewCertificate(); err != nil {
		return err
	}

	onServerCore := []string{"taskset", "--cpu-list", strconv.Itoa(r.cores[len(r.cores)-1])}
	if err := r.startNginx(onServerCore); err != nil {
		return err
	}
	var stop func()
	if r.goServer, stop, err = load.Server.Start(r.cert, onServerCore...); err != nil {
		return err
	}
	r.cleanups = append(r.cleanups, stop)
	if r.relay, stop, err = relayChild.Start(r.nginx, onServerCore...); err != nil {
		return err
	}
	r.cleanups = append(r.cleanups, stop)
	return nil
}

func (r *rig) close() {
	for _, cleanup := range slices.Backward(r.cleanups) {
		cleanup()
	}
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
