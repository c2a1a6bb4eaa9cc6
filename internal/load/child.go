package load

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
)

// roleVariable tells a copy of the program which Child it is.
const roleVariable = "SLUICE_LOAD_CHILD"

// A Child is a service that runs in a second copy of this program, so that its
// CPU time and allocations are not counted as the client's. It ends when its
// standard input closes, and so never outlives its parent.
type Child[Config, Addresses any] struct {
	Role string
	// Program is the executable to start, if it is another build of this one.
	Program string
	// Listen starts the service and returns once it can be reached.
	Listen func(Config) (Addresses, error)
}

// Start starts the child. The launcher, if any, is a command such as taskset
// that the program's path is appended to.
func (c Child[Config, Addresses]) Start(config Config, launcher ...string) (addrs Addresses, stop func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return addrs, nil, err
	}
	args := append(slices.Clip(launcher), cmp.Or(c.Program, self))
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+c.Role), os.Stderr
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return addrs, nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return addrs, nil, err
	}
	if err := cmd.Start(); err != nil {
		return addrs, nil, fmt.Errorf("starting the %s: %w", c.Role, err)
	}
	stop = func() {
		stdin.Close()
		cmd.Wait()
	}
	err = json.NewEncoder(stdin).Encode(config)
	if err == nil {
		err = json.NewDecoder(stdout).Decode(&addrs)
	}
	if err != nil {
		stop()
		return addrs, nil, fmt.Errorf("the %s did not start: %w", c.Role, err)
	}
	return addrs, stop, nil
}

// RunIfChild runs the service and exits if Start started this process for it.
// Call it first in main and in TestMain.
func (c Child[Config, Addresses]) RunIfChild() {
	if os.Getenv(roleVariable) != c.Role {
		return
	}
	if err := c.serve(); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", c.Role, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func (c Child[Config, Addresses]) serve() error {
	var config Config
	if err := json.NewDecoder(os.Stdin).Decode(&config); err != nil {
		return err
	}
	addrs, err := c.Listen(config)
	if err != nil {
		return err
	}
	if err := json.NewEncoder(os.Stdout).Encode(addrs); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}
