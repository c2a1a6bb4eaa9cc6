//go:build linux

package main

import (
	"context"
	_ "embed"
	"fmt"
	"strings"
)

//go:embed applicable.txt
var applicable string

// stdTests builds and returns the selected tests of applicable.txt.
func (w *workspace) stdTests(ctx context.Context) ([]test, error) {
	var tests []test
	binaries := map[string]*binary{}
	for line := range strings.Lines(applicable) {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		pkg, name, ok := strings.Cut(line, " ")
		if !ok {
			return nil, fmt.Errorf("applicable.txt: bad line %q", line)
		}
		if !w.selects(pkg, name) {
			continue
		}
		if binaries[pkg] == nil {
			bin, err := w.build(ctx, pkg)
			if err != nil {
				return nil, err
			}
			binaries[pkg] = bin
		}
		tests = append(tests, test{bin: binaries[pkg], name: name})
	}
	return tests, nil
}
