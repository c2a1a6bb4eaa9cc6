//go:build linux

package interop

import (
	"context"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"text/template"
	"time"
)

// watchdog bounds every wait. Only a hang should reach it.
const watchdog = time.Minute

// nobody is the user and group that programs run as when the tests run as
// root. So no configuration depends on who runs them.
const nobody = 65534

// A program is a Debian daemon and the way to run it in the foreground.
type program struct {
	name          string
	debianPackage string
	command       string         // a template of the command line
	config        string         // a template in testdata, rendered to {{.Dir}}/config
	reloadSignal  syscall.Signal // makes it reload gracefully; zero if none does
}

// settings are what templates can refer to.
type settings struct {
	protocol
	RequireClientCert bool
	MaxRequests       int    // on one connection, in all
	MaxStreams        int    // on one HTTP/2 connection, at once
	IdleSeconds       int    // before an idle connection is closed
	Backend           string // the application's address
	User, Password    string // what a proxy demands
	AuthScheme        string // and how

	// These are set by start.
	Dir        string // the process's own directory
	Site       string // the directory of site
	Port       int
	Generation int // counts reloads; servers send it as a header
}

// Addr returns the address to listen on.
func (s settings) Addr() string { return fmt.Sprint("127.0.0.1:", s.Port) }

// A process is a running program.
type process struct {
	program
	settings
	t    *testing.T
	cmd  *exec.Cmd
	kill func() // returns once it has exited
}

// start runs p until the test ends, and returns once it listens.
func (p program) start(t *testing.T, s settings) *process {
	t.Helper()
	dir, err := os.MkdirTemp(site.dir, p.name)
	must(t, err)
	must(t, handOver(dir))
	s.Dir, s.Site, s.Port = dir, site.dir, reservePort(t)
	proc := &process{program: p, settings: s, t: t}
	proc.writeConfig()
	output, err := os.Create(filepath.Join(dir, "output"))
	must(t, err)
	defer output.Close()

	ctx, stop := context.WithCancel(context.Background())
	t.Cleanup(stop)
	argv := strings.Fields(proc.render(p.command))
	cmd := exec.CommandContext(ctx, p.find(t, argv[0]), argv[1:]...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	// The group holds the program's workers too.
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	must(t, cmd.Start())
	proc.cmd = cmd
	exited := make(chan struct{})
	go func() {
		cmd.Wait()
		close(exited)
	}()
	proc.kill = func() {
		stop()
		<-exited
	}
	t.Cleanup(func() {
		proc.kill()
		if t.Failed() {
			text, _ := os.ReadFile(output.Name())
			t.Logf("output of %s:\n%s", p.name, text)
		}
	})
	proc.awaitListening(exited)
	return proc
}

// find looks in /usr/sbin too, which only root has in its PATH.
func (p program) find(t *testing.T, name string) string {
	t.Helper()
	for _, candidate := range []string{name, "/usr/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	t.Fatalf("%s is not installed: apt-get install %s", name, p.debianPackage)
	return ""
}

func (p *process) awaitListening(exited <-chan struct{}) {
	p.t.Helper()
	giveUp := time.After(watchdog)
	for {
		if conn, err := net.Dial("tcp", p.Addr()); err == nil {
			conn.Close()
			return
		}
		select {
		case <-exited:
			p.t.Fatalf("%s ended at start-up: %v", p.name, p.cmd.ProcessState)
		case <-giveUp:
			p.t.Fatalf("%s does not listen on %s", p.name, p.Addr())
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// reloadUntil moves p to the next generation of its configuration. It repeats
// the signal until done is closed, because HAProxy's master ignores it for a
// moment after its first worker has begun to serve.
func (p *process) reloadUntil(done <-chan struct{}) {
	p.Generation++
	p.writeConfig()
	for {
		if err := p.cmd.Process.Signal(p.reloadSignal); err != nil {
			p.t.Error(err)
		}
		select {
		case <-done:
			return
		case <-time.After(2 * time.Second):
		}
	}
}

func (p *process) writeConfig() {
	if p.config == "" {
		return
	}
	text, err := os.ReadFile(filepath.Join("testdata", p.config))
	must(p.t, err)
	must(p.t, os.WriteFile(filepath.Join(p.Dir, "config"), []byte(p.render(string(text))), 0o600))
	must(p.t, handOver(filepath.Join(p.Dir, "config")))
}

func (p *process) render(text string) string {
	list := func(items ...string) []string { return items }
	parsed, err := template.New(p.name).Funcs(template.FuncMap{"list": list}).Parse(text)
	must(p.t, err)
	var out strings.Builder
	must(p.t, parsed.Execute(&out, p.settings))
	return out.String()
}

// reservePort returns a loopback port that stays the test's own. A socket that
// is bound but does not listen keeps the kernel from handing the port out, yet
// lets a server that sets SO_REUSEADDR, as all of these do, bind it.
func reservePort(t *testing.T) int {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	must(t, err)
	t.Cleanup(func() { syscall.Close(fd) })
	must(t, syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	must(t, syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1))
	addr, err := syscall.Getsockname(fd)
	must(t, err)
	return addr.(*syscall.SockaddrInet4).Port
}

// handOver gives a file or tree to the user that programs run as.
func handOver(root string) error {
	if os.Geteuid() != 0 {
		return nil
	}
	return filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return os.Lchown(path, nobody, nobody)
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
