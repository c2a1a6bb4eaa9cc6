// Bench measures sluice against net/http, fasthttp, a bare socket and h2load,
// with nginx and a Go server on loopback. It runs on Linux.
//
//	go run . [-run REGEXP] [-peers LIST] [-rounds N] [-duration TIME] [-cpuprofile FILE] [-write DIR]
//	go run . -against OTHER_BUILD -run REGEXP [-rounds N] [-duration TIME]
//	go run . -sick
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sluice/sluice/internal/load"
)

func main() {
	runIfChild()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func runIfChild() {
	load.Server.RunIfChild()
	relayChild.RunIfChild()
	roundChild.RunIfChild()
	proxyChild.RunIfChild()
}

// options is the command line.
type options struct {
	workloads  []workload
	extras     []extra
	peers      []peer
	rounds     int
	duration   time.Duration
	cpuProfile string
	writeDir   string
	against    string
	sick       bool
}

func (o *options) hasPeer(name string) bool {
	return slices.ContainsFunc(o.peers, func(p peer) bool { return p.name == name })
}

func parseOptions(args []string) (*options, error) {
	o := new(options)
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	pattern := flags.String("run", "", "run only the workloads whose names match `regexp`")
	peerList := flags.String("peers", peerKeys(), "comma-separated `list` of clients")
	flags.IntVar(&o.rounds, "rounds", 5, "interleaved rounds")
	flags.DurationVar(&o.duration, "duration", 200*time.Millisecond, "measured time of one client in one round")
	flags.StringVar(&o.cpuProfile, "cpuprofile", "", "write a CPU profile of sluice's rounds to `file`")
	flags.StringVar(&o.writeDir, "write", "", "regenerate the tables in `dir`/performance.md and benchmarks.md, and performance.svg")
	flags.StringVar(&o.against, "against", "", "compare sluice with the one in another build of this `program`, in 40 rounds of 80ms by default")
	flags.BoolVar(&o.sick, "sick", false, "only compare how sluice, net/http and haproxy cope with a sick backend; takes a minute")
	flags.Parse(args)
	if o.against != "" {
		// Many short rounds tell builds apart better than a few long ones.
		o.rounds = 40
		o.duration = 80 * time.Millisecond
		flags.Parse(args) // what the command line says still wins
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("unexpected argument %q; choose workloads with -run", flags.Arg(0))
	}
	if o.rounds < 1 || o.duration <= 0 {
		return nil, errors.New("-rounds and -duration must be positive")
	}
	for key := range strings.SplitSeq(*peerList, ",") {
		i := slices.IndexFunc(peers, func(p peer) bool { return p.key == strings.TrimSpace(key) })
		if i < 0 {
			return nil, fmt.Errorf("-peers: no client %q; there are %s", key, peerKeys())
		}
		if !o.hasPeer(peers[i].name) {
			o.peers = append(o.peers, peers[i])
		}
	}
	if err := o.choose(*pattern); err != nil {
		return nil, fmt.Errorf("-run: %w", err)
	}
	if o.against != "" && (len(o.workloads) == 0 || o.cpuProfile != "" || o.writeDir != "") {
		return nil, errors.New("-against compares rows of CPU per request, without -cpuprofile or -write")
	}
	if o.cpuProfile != "" && !o.hasPeer(load.Sluice) {
		return nil, errors.New("-cpuprofile needs sluice in -peers")
	}
	if o.writeDir == "" {
		return o, nil
	}
	if !o.hasPeer(load.Sluice) || !o.hasPeer(load.Baseline) {
		return nil, errors.New("-write needs sluice and baseline in -peers")
	}
	for _, page := range []string{summaryPage, fullPage} {
		if _, _, err := readAroundTable(filepath.Join(o.writeDir, page)); err != nil {
			return nil, err // now, not after the run
		}
	}
	return o, nil
}

func (o *options) choose(pattern string) error {
	match, err := regexp.Compile(pattern)
	if err != nil {
		return err
	}
	var names []string
	for _, e := range extras {
		names = append(names, e.name)
		if match.MatchString(e.name) {
			o.extras = append(o.extras, e)
		}
	}
	for _, w := range workloads {
		names = append(names, w.name)
		if match.MatchString(w.name) {
			o.workloads = append(o.workloads, w)
		}
	}
	if len(o.workloads)+len(o.extras) == 0 {
		return fmt.Errorf("%q matches none of\n  %s", pattern, strings.Join(names, "\n  "))
	}
	return nil
}

// results holds everything that a run measured.
type results struct {
	setup    string // hardware, versions and rounds
	rows     []row
	findings []finding
}

// A row is a workload's figures.
type row struct {
	workload
	summaries []load.Summary
}

// of returns a client's figures, which are zero if it did not run.
func (r row) of(client string) load.Summary {
	s, _ := load.Find(r.summaries, client)
	return s
}

func run(ctx context.Context, args []string, out io.Writer) error {
	o, err := parseOptions(args)
	if err != nil {
		return err
	}
	if o.sick {
		return compareSickness(ctx, out)
	}
	r, err := startRig(o)
	if err != nil {
		return err
	}
	defer r.close()

	res := results{setup: r.describe()}
	fmt.Fprintln(out, res.setup)
	if o.against != "" {
		return r.compareBuilds(ctx, out)
	}
	// The extras go first: goroutines left for reuse by a load would be
	// missing from the memory that idle connections are seen to take.
	for _, e := range o.extras {
		found, err := r.measureExtra(ctx, e)
		if err != nil {
			return fmt.Errorf("%s: %w", e.name, err)
		}
		found.print(out)
		res.findings = append(res.findings, found)
	}
	for _, w := range o.workloads {
		summaries, err := r.measure(ctx, w)
		if err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
		if len(summaries) > 0 {
			fmt.Fprintf(out, "\n%s\n", w.name)
			load.WriteTable(out, summaries)
			measured := row{w, summaries}
			if ratio := measured.overDirect(); ratio > 0 {
				fmt.Fprintf(out, "  sluice takes %.3f times the CPU of direct use\n", ratio)
			}
			res.rows = append(res.rows, measured)
		}
	}
	if o.hasPeer(load.Sluice) && o.hasPeer(load.Baseline) && len(res.rows) > 0 {
		printVerdicts(out, res.rows)
	}
	if o.cpuProfile != "" {
		if err := r.profile.write(o.cpuProfile); err != nil {
			return err
		}
	}
	if o.writeDir != "" {
		return writeDocs(o.writeDir, res)
	}
	return nil
}
