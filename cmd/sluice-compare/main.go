// Sluice-compare sends the same load through http.DefaultTransport, a
// well-configured net/http transport and sluice, and prints what each costs.
//
//	sluice-compare                  against a built-in server, in about 15 s
//	sluice-compare [flags] URL      against your own endpoint
//
// Run it with -help for the flags. It exits with 1 if a request failed or got
// a 5xx status, and with 2 for a mistake on the command line.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/sluice/sluice/internal/load"
)

func main() {
	load.Server.RunIfChild()
	os.Exit(run(context.Background(), os.Args[1:], os.Stdout, os.Stderr))
}

// run returns the exit status. Results go to stdout, progress to stderr.
func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	o, err := parseOptions(args, stderr)
	if errors.Is(err, flag.ErrHelp) {
		fmt.Fprint(stdout, usage)
		return 0
	}
	if err != nil {
		fmt.Fprintf(stderr, "sluice-compare: %v\nRun sluice-compare -help for the flags.\n", err)
		return 2
	}
	out := &report{stdout: stdout, stderr: stderr, asJSON: o.json}
	if o.url == nil {
		err = compareBuiltIn(ctx, o, out)
	} else {
		err = compareEndpoint(ctx, o, out)
	}
	if err == nil {
		err = out.finish()
	}
	if err != nil {
		fmt.Fprintf(stderr, "sluice-compare: %v\n", err)
		return 1
	}
	return 0
}
