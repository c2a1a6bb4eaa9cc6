//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	productPath = "github.com/sluice/sluice"
	tempModule  = "conformance.test"
	hookPackage = tempModule + "/hook"
)

// A workspace is a temporary module in which hooked test binaries are built.
type workspace struct {
	options
	dir     string
	overlay string
}

// A binary is the compiled tests of one package.
type binary struct {
	pkg  string
	path string
	dir  string // the package's source directory, where its tests run
}

// setUp writes the overlay and a module that takes sluice from checkout.
func (w *workspace) setUp(ctx context.Context, checkout string) error {
	checkout, err := filepath.Abs(checkout)
	if err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(checkout, "go.mod")); err != nil {
		return fmt.Errorf("not a checkout of sluice: %w", err)
	}
	hook, err := inject.ReadFile("inject/hook.go.txt")
	if err != nil {
		return err
	}
	if err := writeFile(filepath.Join(w.dir, "module/hook/hook.go"), hook); err != nil {
		return err
	}
	if sums, err := os.ReadFile(filepath.Join(checkout, "go.sum")); err == nil {
		if err := writeFile(filepath.Join(w.dir, "module/go.sum"), sums); err != nil {
			return err
		}
	}
	if _, err := w.goCommand(ctx, "mod", "init", tempModule); err != nil {
		return err
	}
	if _, err := w.goCommand(ctx, "mod", "edit", "-require="+productPath+"@v0.0.0", "-replace="+productPath+"="+checkout); err != nil {
		return err
	}
	goroot, err := w.goCommand(ctx, "env", "GOROOT")
	if err != nil {
		return err
	}
	w.overlay, err = writeOverlay(filepath.Join(w.dir, "overlay"), goroot)
	return err
}

// build compiles the tests of pkg with the hook.
func (w *workspace) build(ctx context.Context, pkg string) (*binary, error) {
	dir, err := w.goCommand(ctx, "list", "-mod=mod", "-find", "-f={{.Dir}}", pkg)
	if err != nil {
		return nil, err
	}
	out := filepath.Join(w.dir, "bin", pkg)
	// The hook has no tests; naming it makes the go command resolve its imports.
	// The netgo tag keeps DNS queries in Go, where the overlay refuses them.
	_, err = w.goCommand(ctx, "test", "-c", "-mod=mod", "-vet=off", "-tags=netgo", "-ldflags=-w",
		fmt.Sprint("-race=", w.race), "-overlay="+w.overlay, "-o="+out+"/", pkg, hookPackage)
	if err != nil {
		return nil, err
	}
	paths, _ := filepath.Glob(filepath.Join(out, "*.test"))
	if len(paths) != 1 {
		return nil, fmt.Errorf("building %s left %d test binaries, want 1", pkg, len(paths))
	}
	return &binary{pkg: pkg, path: paths[0], dir: dir}, nil
}

// goCommand runs the go command in the temporary module and returns its output.
func (w *workspace) goCommand(ctx context.Context, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir = filepath.Join(w.dir, "module")
	cmd.Env = append(cmd.Environ(), "GOWORK=off")
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s: %w\n%s%s", args[0], err, &stderr, out)
	}
	return strings.TrimSpace(string(out)), nil
}

func writeFile(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o666)
}
