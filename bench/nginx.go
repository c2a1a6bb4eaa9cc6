package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sluice/sluice/internal/load"
)

const (
	echoModule       = "/usr/lib/nginx/modules/ngx_http_echo_module.so"
	nginxConnections = 4096
	// inlineLimit is the longest text that is put in the configuration, from
	// where nginx serves it fastest.
	inlineLimit = 1000
)

// The limits are high enough that nginx never closes a connection or refuses
// a stream during a round.
const nginxConfig = `
load_module %[1]s;
daemon off;
master_process off;
pid nginx.pid;
error_log stderr error;
events { worker_connections %[2]d; }
http {
	access_log off;
	client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
	keepalive_requests 1000000000;
	keepalive_timeout 1h;
	http2_max_concurrent_streams 1024;
	sendfile on;
	open_file_cache max=100;
	default_type application/json;
	ssl_protocols TLSv1.3;
	ssl_certificate cert.pem;
	ssl_certificate_key key.pem;
	server {
		root .;
%[3]s
	}
}
`

func findNginx() (string, error) {
	path, err := exec.LookPath("nginx")
	if err != nil {
		path, err = exec.LookPath("/usr/sbin/nginx") // not on an ordinary user's PATH
	}
	if _, moduleErr := os.Stat(echoModule); err != nil || moduleErr != nil {
		return "", errors.New("nginx or its echo module is missing: run `apt-get install nginx-light libnginx-mod-http-echo`")
	}
	return path, nil
}

// hostAddress returns the i-th loopback address with the port of addr.
// The first is 127.0.0.1.
func hostAddress(addr string, i int) string {
	_, port, _ := net.SplitHostPort(addr)
	return fmt.Sprintf("127.0.%d.%d:%s", i/250, 1+i%250, port)
}

func (r *rig) startNginx(launcher []string) error {
	var err error
	if r.nginx, err = freeAddresses(); err != nil {
		return err
	}
	directives, err := r.serverDirectives()
	if err != nil {
		return err
	}
	config := fmt.Appendf(nil, nginxConfig, echoModule, nginxConnections, strings.Join(directives, "\n"))
	for name, content := range map[string][]byte{"nginx.conf": config, "cert.pem": r.cert.Cert, "key.pem": r.cert.Key} {
		if err := os.WriteFile(filepath.Join(r.dir, name), content, 0o600); err != nil {
			return err
		}
	}

	cmd := exec.Command(launcher[0], slices.Concat(launcher[1:], []string{r.nginxBin, "-p", r.dir, "-c", "nginx.conf"})...)
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	go func() {
		cmd.Wait()
		close(exited)
	}()
	r.cleanups = append(r.cleanups, func() {
		cmd.Process.Kill()
		<-exited
	})
	// nginx writes its process ID once it is listening everywhere.
	for giveUp := time.After(deadline); ; {
		if _, err := os.Stat(filepath.Join(r.dir, "nginx.pid")); err == nil {
			return nil
		}
		select {
		case <-exited:
			return fmt.Errorf("nginx did not start: %v", cmd.ProcessState)
		case <-giveUp:
			return fmt.Errorf("nginx did not start in %v", deadline)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func freeAddresses() (load.Addresses, error) {
	addrs := load.Addresses{}
	for _, protocol := range load.Protocols {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer listener.Close()
		addrs[protocol] = listener.Addr().String()
	}
	return addrs, nil
}

// serverDirectives returns the sockets and locations that the chosen workloads
// and extras need.
func (r *rig) serverDirectives() ([]string, error) {
	hosts := 1
	resources := map[resource]bool{{plain, small}: true}
	for _, w := range r.workloads {
		hosts = max(hosts, w.hosts)
		resources[w.resource()] = true
	}
	for _, e := range r.extras {
		resources[resource{plain, e.reply}] = true
	}

	directives := []string{
		fmt.Sprintf("listen %s ssl backlog=4096;", r.nginx[h1s]),
		fmt.Sprintf("listen %s ssl http2 backlog=4096;", r.nginx[h2]),
		fmt.Sprintf("add_header %s $http_x_request_id;", load.IDHeader),
	}
	for i := range hosts {
		directives = append(directives, fmt.Sprintf("listen %s backlog=4096;", hostAddress(r.nginx[h1], i)))
	}
	for name, values := range load.ReplyHeader {
		directives = append(directives, fmt.Sprintf("add_header %s '%s';", name, values[0]))
	}
	for res := range resources {
		handler, err := r.handler(res)
		if err != nil {
			return nil, err
		}
		directives = append(directives, fmt.Sprintf("location %s { %s }", res.path(), handler))
		if res.style == delayed || res.style == afterUpload {
			if handler, err = r.handler(resource{plain, res.size}); err != nil {
				return nil, err
			}
			directives = append(directives, fmt.Sprintf("location @%s { %s }", res.path(), handler))
		}
	}
	return directives, nil
}

// handler returns the directives that serve res, and writes any file they need.
func (r *rig) handler(res resource) (string, error) {
	switch res.style {
	case delayed:
		return fmt.Sprintf("echo_sleep %g; echo_exec @%s;", backendDelay.Seconds(), res.path()), nil
	case afterUpload:
		return fmt.Sprintf("echo_read_request_body; echo_exec @%s;", res.path()), nil
	case chunked:
		var echoes strings.Builder
		for chunk := range slices.Chunk(load.Payload(res.size), inlineLimit) {
			fmt.Fprintf(&echoes, "echo -n -- '%s';", chunk)
		}
		return echoes.String(), nil
	case gzipped:
		var packed bytes.Buffer
		packer := gzip.NewWriter(&packed)
		err := errors.Join(load.WritePayload(packer, res.size), packer.Close(),
			os.WriteFile(filepath.Join(r.dir, fmt.Sprint(res.size, ".gz")), packed.Bytes(), 0o600))
		return fmt.Sprintf("gzip_static always; rewrite ^ /%d break;", res.size), err
	}
	if res.size <= inlineLimit {
		return fmt.Sprintf("return 200 '%s';", load.Payload(res.size)), nil
	}
	_, err := r.payloadFile(res.size)
	return fmt.Sprintf("rewrite ^ /%d break;", res.size), err
}
