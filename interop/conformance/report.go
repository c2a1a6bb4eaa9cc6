//go:build linux

package main

import (
	"fmt"
	"strings"
	"unicode"
)

// How much of a failure is shown without -v.
const (
	excerptLines = 8
	excerptWidth = 200
)

// A tally prints and counts the results of tests run with sluice.
type tally struct {
	options
	verdicts map[verdict]int
	requests int
}

func (t *tally) add(r result) {
	// Every test given to sluice has been seen to send requests, all over loopback.
	switch {
	case r.outside != "":
		r.verdict, r.output = fail, "tried to reach "+r.outside+"\n"+r.output
	case r.verdict == pass && r.requests == 0:
		r.verdict, r.output = fail, "no request went through the hook\n"+r.output
		if t.module != "" {
			r.verdict = skip // a module's test may race with its own request
		}
	}
	t.verdicts[r.verdict]++
	t.requests += r.requests

	if r.verdict != pass || t.verbose {
		fmt.Printf("%s %s (%.2fs, %d requests)\n", r.verdict, r.test, r.elapsed.Seconds(), r.requests)
	}
	if r.verdict == pass && r.retries > 0 {
		fmt.Printf("FLAKY %s: passed on try %d\n", r.test, r.retries+1)
	}
	if r.verdict != pass {
		printOutput(r.output, t.verbose)
	}
}

// printOutput prints a test's output, in full or as an excerpt.
func printOutput(output string, full bool) {
	output = strings.Map(printable, output)
	if full {
		for line := range strings.Lines(output) {
			fmt.Printf("    %s\n", strings.TrimSuffix(line, "\n"))
		}
		return
	}
	shown, timedOut := 0, false
	for line := range strings.Lines(output) {
		// Of the stacks after a timeout, show only where the test is stuck.
		if isFraming(line) || timedOut && !strings.Contains(line, "_test.go:") {
			continue
		}
		if shown == excerptLines {
			fmt.Println("    ...")
			return
		}
		fmt.Printf("    %.*s\n", excerptWidth, strings.TrimSpace(line))
		shown++
		timedOut = timedOut || strings.HasPrefix(line, "panic: test timed out")
	}
}

func printable(r rune) rune {
	if unicode.IsPrint(r) || r == '\n' || r == '\t' {
		return r
	}
	return '?'
}

// isFraming reports whether a line of test output says nothing about a failure.
func isFraming(line string) bool {
	line = strings.TrimSpace(line)
	return line == "" || line == "PASS" || line == "FAIL" || line == "exit status 1" ||
		strings.HasPrefix(line, "=== ") || strings.HasPrefix(line, "--- ")
}

func (t *tally) printSummary() {
	fmt.Printf("%d requests went through sluice\n", t.requests)
	fmt.Printf("%d passed, %d failed, %d skipped\n", t.verdicts[pass], t.verdicts[fail], t.verdicts[skip])
}
