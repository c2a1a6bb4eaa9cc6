package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"net"
	"net/netip"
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
	nginxConnections = 16384
	// nginx listens on this many loopback IPs.
	h1Hosts = 1000
	h2Hosts = 300
	// streamLimit is that of the second HTTP/2 port.
	streamLimit = 100
	// inlineLimit is the longest text that is put in the configuration, from
	// where nginx serves it fastest.
	inlineLimit = 1000
)

// The limits are high enough that nginx never closes a connection or refuses
// a stream during a round, except on the port that has streamLimit.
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
	root .;
%[3]s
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

// hostIP returns the i-th loopback IP. The first is 127.0.0.1.
func hostIP(i int) netip.Addr {
	return netip.AddrFrom4([4]byte{127, 0, byte(i / 250), byte(1 + i%250)})
}

// hostAddress returns the i-th loopback IP with the port of addr.
func hostAddress(addr string, i int) string { return withHost(addr, hostIP(i).String()) }

func withHost(addr, host string) string {
	_, port, _ := net.SplitHostPort(addr)
	return net.JoinHostPort(host, port)
}

func (r *rig) startNginx(launcher []string) error {
	var err error
	r.nginx, err = freeAddresses()
	if err != nil {
		return err
	}
	locations, err := r.locations()
	if err != nil {
		return err
	}
	config := fmt.Appendf(nil, nginxConfig, echoModule, nginxConnections, r.serverBlocks(locations))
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
	for _, protocol := range append(slices.Clip(load.Protocols), h2Limited) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer listener.Close()
		addrs[protocol] = listener.Addr().String()
	}
	return addrs, nil
}

// serverBlocks returns nginx's two servers, which differ in their stream limit.
func (r *rig) serverBlocks(locations []string) string {
	listen := func(port load.Protocol, hosts int, options string) (directives []string) {
		for i := range hosts {
			directives = append(directives, fmt.Sprintf("listen %s %s backlog=4096;", hostAddress(r.nginx[port], i), options))
		}
		return directives
	}
	return strings.Join(slices.Concat(
		[]string{"server {"}, listen(h1, h1Hosts, ""), listen(h1s, 1, "ssl"), listen(h2, h2Hosts, "ssl http2"), locations,
		[]string{"}", "server {", fmt.Sprintf("http2_max_concurrent_streams %d;", streamLimit)}, listen(h2Limited, h2Hosts, "ssl http2"), locations,
		[]string{"}"},
	), "\n")
}

// locations returns the directives that serve what the chosen workloads and
// extras ask for.
func (r *rig) locations() ([]string, error) {
	resources := map[resource]bool{{plain, small}: true}
	for _, w := range r.workloads {
		resources[w.resource()] = true
	}
	for _, e := range r.extras {
		for _, res := range e.resources {
			resources[res] = true
		}
	}

	directives := []string{fmt.Sprintf("add_header %s $http_x_request_id;", load.IDHeader)}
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
			handler, err = r.handler(resource{plain, res.size})
			if err != nil {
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
	case longHead:
		// Every value is new in each response, so that no cache can share it.
		fields := `add_header ETag '"$request_id"';`
		for i := range 23 {
			fields += fmt.Sprintf("add_header X-Policy-%02d '${request_id}%x';", i, load.Payload(77))
		}
		handler, err := r.handler(resource{plain, res.size})
		return fields + handler, err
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
