//go:build linux

package main

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"strings"
)

// moduleTests builds the tests of w.module and runs them with net/http.
// It returns those that pass, send a request and stay on loopback.
// The patterns are import paths, or relative to the module's root.
func (w *workspace) moduleTests(ctx context.Context, patterns []string) ([]test, error) {
	pkgs, err := w.modulePackages(ctx, patterns)
	if err != nil {
		return nil, err
	}
	var all []test
	for _, pkg := range pkgs {
		tests, err := w.packageTests(ctx, pkg)
		if err != nil {
			return nil, err
		}
		all = append(all, tests...)
	}

	var usable []test
	var outside, notPassing, noRequest int
	err = w.runAll(ctx, all, func(r result) {
		switch {
		case r.outside != "":
			outside++
			fmt.Printf("left out %s: names outside target %s\n", r.test, r.outside)
		case r.verdict != pass:
			notPassing++
			fmt.Printf("left out %s: %s with net/http\n", r.test, r.verdict)
			if w.verbose {
				printOutput(r.output, true)
			}
		case r.requests == 0:
			noRequest++
		default:
			usable = append(usable, test{bin: r.bin, name: r.name})
		}
	})
	if err != nil {
		return nil, err
	}
	fmt.Printf("%s: %d tests, %d compared; left out: %d send no request, %d do not pass with net/http, %d name an outside target\n",
		w.module, len(all), len(usable), noRequest, notPassing, outside)
	return usable, nil
}

// modulePackages adds the module to the workspace
// and lists its matching packages that have tests.
func (w *workspace) modulePackages(ctx context.Context, patterns []string) ([]string, error) {
	module, version, ok := strings.Cut(w.module, "@")
	if !ok {
		return nil, fmt.Errorf("-module %s: want MODULE@VERSION", w.module)
	}
	if _, err := w.goCommand(ctx, "mod", "edit", "-require="+module+"@"+version); err != nil {
		return nil, err
	}
	if len(patterns) == 0 {
		patterns = []string{"..."}
	}
	args := []string{"list", "-mod=mod", "-find", "-f={{if or .TestGoFiles .XTestGoFiles}}{{.Module.Path}} {{.ImportPath}}{{end}}"}
	for _, p := range patterns {
		args = append(args, path.Join(module, strings.TrimPrefix(p, module)))
	}
	out, err := w.goCommand(ctx, args...)
	if err != nil {
		return nil, err
	}
	var pkgs []string
	for line := range strings.SplitSeq(out, "\n") {
		if pkg, ok := strings.CutPrefix(line, module+" "); ok {
			pkgs = append(pkgs, pkg)
		}
	}
	return pkgs, nil
}

var testName = regexp.MustCompile(`(?m)^(Test|Example)\S*$`)

// packageTests builds pkg and lists its selected top-level tests, as baselines.
func (w *workspace) packageTests(ctx context.Context, pkg string) ([]test, error) {
	bin, err := w.build(ctx, pkg)
	if err != nil {
		return nil, err
	}
	r, err := w.execute(ctx, test{bin: bin, baseline: true}, "-test.list=.")
	if err != nil {
		return nil, fmt.Errorf("listing the tests of %s: %w\n%s", pkg, err, r.output)
	}
	var tests []test
	for _, name := range testName.FindAllString(r.output, -1) {
		if w.selects(pkg, name) {
			tests = append(tests, test{bin: bin, name: name, baseline: true})
		}
	}
	return tests, nil
}
