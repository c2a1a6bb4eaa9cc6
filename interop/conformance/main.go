//go:build linux

// Conformance runs Go's own net/http tests, or the tests of any module,
// with every http.Transport routed through sluice. See README.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"syscall"
	"time"
)

const usage = `usage: conformance [flags] CHECKOUT
       conformance [flags] -module MODULE@VERSION [PKG...] CHECKOUT
`

type options struct {
	module   string
	filter   *regexp.Regexp
	race     bool
	verbose  bool
	keep     bool
	parallel int
	timeout  time.Duration
}

// selects reports whether the -run flag selects a test.
func (o options) selects(pkg, name string) bool {
	return o.filter.MatchString(name) || o.filter.MatchString(pkg+" "+name)
}

func main() {
	if len(os.Args) > 2 && os.Args[1] == insideArg {
		fatal(enterNamespace(os.Args[2:]))
	}
	opts, args := parseFlags()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()
	failed, err := run(ctx, opts, args[:len(args)-1], args[len(args)-1])
	if err != nil {
		fatal(err)
	}
	if failed > 0 {
		os.Exit(1)
	}
}

func parseFlags() (options, []string) {
	o := options{filter: new(regexp.Regexp)}
	flag.TextVar(o.filter, "run", regexp.MustCompile(""), "run only the tests whose name, or package and name, match `regexp`")
	flag.StringVar(&o.module, "module", "", "run the tests of `module@version` instead of Go's")
	flag.BoolVar(&o.race, "race", false, "enable the race detector")
	flag.BoolVar(&o.verbose, "v", false, "print every verdict, and failures in full")
	flag.BoolVar(&o.keep, "work", false, "print and keep the temporary directory")
	flag.IntVar(&o.parallel, "p", 4, "how many tests run at once")
	flag.DurationVar(&o.timeout, "timeout", 0, "limit for each test (default 10s; 1m with -race or -module)")
	flag.Usage = func() {
		fmt.Fprint(os.Stderr, usage)
		flag.PrintDefaults()
	}
	flag.Parse()
	if flag.NArg() == 0 || flag.NArg() > 1 && o.module == "" || o.parallel < 1 {
		flag.Usage()
		os.Exit(2)
	}
	if o.timeout <= 0 {
		o.timeout = 10 * time.Second
		if o.race || o.module != "" {
			o.timeout = time.Minute
		}
	}
	return o, flag.Args()
}

// run runs the tests and returns how many failed.
func run(ctx context.Context, opts options, patterns []string, checkout string) (int, error) {
	if err := checkIsolation(ctx); err != nil {
		return 0, err
	}
	dir, err := os.MkdirTemp("", "conformance")
	if err != nil {
		return 0, err
	}
	if opts.keep {
		fmt.Println("WORK=" + dir)
	} else {
		defer os.RemoveAll(dir)
	}
	w := &workspace{options: opts, dir: dir}
	if err := w.setUp(ctx, checkout); err != nil {
		return 0, err
	}

	var tests []test
	if opts.module == "" {
		tests, err = w.stdTests(ctx)
	} else {
		tests, err = w.moduleTests(ctx, patterns)
	}
	if err != nil {
		return 0, err
	}
	if len(tests) == 0 {
		return 0, errors.New("no tests to run")
	}
	t := &tally{options: opts, verdicts: map[verdict]int{}}
	if err := w.runAll(ctx, tests, t.add); err != nil {
		return 0, err
	}
	t.printSummary()
	return t.verdicts[fail], nil
}

func fatal(err error) {
	fmt.Fprintln(os.Stderr, "conformance:", err)
	os.Exit(2)
}
