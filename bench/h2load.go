package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	"github.com/sluice/sluice/internal/load"
)

// h2loadRound is the reference for HTTP/2: nghttp2's load generator, in C. It
// inherits the client's core. It varies only the path, checks only statuses and
// the number of bytes, and reports no percentiles.
func h2loadRound(ctx context.Context, j *job) (load.Result, error) {
	args, err := h2loadArguments(j, j.request.URLs[0])
	if err != nil {
		return load.Result{}, err
	}
	args = append(args, "--clients=1", fmt.Sprint("--max-concurrent-streams=", j.callers))
	// A run of one request costs the start-up and the handshake, which the
	// other peers' warm-up excludes.
	startup, err := runH2load(ctx, "h2", j.reply, append(args, "--requests=1"))
	if err != nil {
		return load.Result{}, err
	}
	result, err := runH2load(ctx, "h2", j.reply, append(args, fmt.Sprintf("--duration=%dms", j.plan.Duration.Milliseconds())))
	result.CPU, result.Elapsed = max(result.CPU-startup.CPU, 0), j.plan.Duration
	return result, err
}

// h2loadArguments returns the command that sends the job's requests to url.
func h2loadArguments(j *job, url string) ([]string, error) {
	var urls []byte
	for seq := range uint64(1000) {
		urls = append(load.AppendID(append(urls, url...), seq), '\n')
	}
	list := filepath.Join(j.rig.dir, "urls")
	if err := os.WriteFile(list, urls, 0o600); err != nil {
		return nil, err
	}
	args := []string{"h2load", "--input-file=" + list, "--header=Accept-Encoding: gzip"}
	for name, values := range j.request.Header {
		args = append(args, "--header="+name+": "+values[0])
	}
	if j.request.SendID {
		args = append(args, fmt.Sprintf("--header=%s: %s", load.IDHeader, load.AppendID(nil, 1)))
	}
	if j.upload == 0 {
		return args, nil
	}
	body, err := j.rig.payloadFile(j.upload)
	return append(args, "--data="+body), err
}

var h2loadReport = regexp.MustCompile(`(?s)Application protocol: (\S+)\n.* (\d+) succeeded, 0 failed, 0 errored, 0 timeout\n` +
	`status codes: \d+ 2xx, 0 3xx, 0 4xx, 0 5xx\n.*\((\d+)\) data\n`)

func runH2load(ctx context.Context, alpn string, replySize int, command []string) (load.Result, error) {
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		return load.Result{}, fmt.Errorf("%w\n%s", err, output)
	}
	return parseH2load(string(output), alpn, replySize, cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime())
}

func parseH2load(output, alpn string, replySize int, cpu time.Duration) (load.Result, error) {
	m := h2loadReport.FindStringSubmatch(output)
	if m == nil || m[1] != alpn {
		return load.Result{}, fmt.Errorf("not every request succeeded over %s:\n%s", alpn, output)
	}
	responses, _ := strconv.ParseInt(m[2], 10, 64)
	received, _ := strconv.ParseInt(m[3], 10, 64)
	if received < responses*int64(replySize) {
		return load.Result{}, fmt.Errorf("%d responses of %d bytes came to only %d bytes", responses, replySize, received)
	}
	return load.Result{Responses: responses, CPU: cpu, Opened: 1}, nil
}
