package main

import (
	"bytes"
	"errors"
	"os"
	"runtime/pprof"

	pprofile "github.com/google/pprof/profile"

	"github.com/sluice/sluice/internal/load"
)

// A profile gathers the CPU profiles of separate rounds.
type profile struct {
	parts []*bytes.Buffer
	err   error
}

// observer returns the load.Plan.Observe for a client's rounds.
func (r *rig) observer(client string) func() (stop func()) {
	if client != load.Sluice || r.cpuProfile == "" {
		return nil
	}
	return r.profile.start
}

func (p *profile) start() (stop func()) {
	part := new(bytes.Buffer)
	p.parts = append(p.parts, part)
	p.err = errors.Join(p.err, pprof.StartCPUProfile(part))
	return pprof.StopCPUProfile
}

func (p *profile) write(name string) error {
	if p.err != nil {
		return p.err
	}
	if len(p.parts) == 0 {
		return errors.New("-cpuprofile: none of the chosen measurements is profiled")
	}
	var parsed []*pprofile.Profile
	for _, part := range p.parts {
		one, err := pprofile.Parse(part)
		if err != nil {
			return err
		}
		parsed = append(parsed, one)
	}
	merged, err := pprofile.Merge(parsed)
	if err != nil {
		return err
	}
	file, err := os.Create(name)
	if err != nil {
		return err
	}
	return errors.Join(merged.Write(file), file.Close())
}
