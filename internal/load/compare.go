package load

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// A Result is one round of one client.
type Result struct {
	Responses int64         // complete responses, after the warm-up
	Elapsed   time.Duration // the time that they took,
	CPU       time.Duration // the client's user and system time,
	Mallocs   uint64        // its heap allocations,
	P50, P99  time.Duration // and their latency, to the end of the body
	Opened    int64         // connections, the warm-up's included
	Outcomes  Outcomes
}

// A Contender is a client in a comparison.
type Contender struct {
	Name string
	// Round measures a fresh instance of the client.
	Round func() (Result, error)
}

// A Summary holds a client's medians over the rounds that got a response.
type Summary struct {
	Client    string  `json:"client"`
	PerSecond float64 `json:"requests_per_second"`
	CPUMicros float64 `json:"cpu_us_per_request"`
	// Gain is how many times less CPU a request cost than with the Baseline
	// client, as the median of the rounds' ratios. It is zero if unknown.
	Gain      float64 `json:"times_less_cpu"`
	P50Micros float64 `json:"p50_us"`
	P99Micros float64 `json:"p99_us"`
	Allocs    float64 `json:"allocations_per_request"`
	Opened    float64 `json:"connections_opened"`
	// Outcomes are totals over all rounds.
	Outcomes

	rounds []Result
}

// Compare gives each contender a turn in each round, so that a change in the
// machine's speed reaches them all, and rotates who goes first.
func Compare(ctx context.Context, contenders []Contender, rounds int) ([]Summary, error) {
	summaries := make([]Summary, len(contenders))
	for round := range rounds {
		for turn := range contenders {
			i := (round + turn) % len(contenders)
			result, err := contenders[i].Round()
			if ctx.Err() != nil {
				return nil, context.Cause(ctx)
			}
			if err != nil {
				return nil, fmt.Errorf("%s: %w", contenders[i].Name, err)
			}
			summaries[i].rounds = append(summaries[i].rounds, result)
		}
	}
	for i, c := range contenders {
		summaries[i] = summarize(c.Name, summaries[i].rounds)
	}
	if baseline, ok := Find(summaries, Baseline); ok {
		for i := range summaries {
			summaries[i].Gain = summaries[i].GainOver(baseline)
		}
	}
	return summaries, nil
}

// Find returns the summary of the named client.
func Find(summaries []Summary, client string) (Summary, bool) {
	for _, s := range summaries {
		if s.Client == client {
			return s, true
		}
	}
	return Summary{}, false
}

func summarize(client string, rounds []Result) Summary {
	figure := func(of func(Result) float64) float64 {
		var values []float64
		for _, r := range rounds {
			if r.Responses > 0 {
				values = append(values, of(r))
			}
		}
		return Median(values)
	}
	s := Summary{
		Client:    client,
		PerSecond: figure(func(r Result) float64 { return float64(r.Responses) / max(r.Elapsed, 1).Seconds() }),
		CPUMicros: figure(cpuPerRequest),
		P50Micros: figure(func(r Result) float64 { return micros(r.P50) }),
		P99Micros: figure(func(r Result) float64 { return micros(r.P99) }),
		Allocs:    figure(func(r Result) float64 { return float64(r.Mallocs) / float64(r.Responses) }),
		Opened:    figure(func(r Result) float64 { return float64(r.Opened) }),
		Outcomes:  newOutcomes(),
		rounds:    rounds,
	}
	for _, r := range rounds {
		s.merge(r.Outcomes)
	}
	return s
}

// GainOver returns how many times less CPU a request cost s than other, as the
// median of the rounds' ratios. It is zero if no round measured both.
func (s Summary) GainOver(other Summary) float64 { return Median(s.GainsOver(other)) }

// GainsOver returns, for each round that measured both, how many times less
// CPU a request cost s than other.
func (s Summary) GainsOver(other Summary) []float64 {
	var ratios []float64
	for i, theirs := range other.rounds {
		if ours := s.rounds[i]; ours.Responses > 0 && theirs.Responses > 0 && ours.CPU > 0 {
			ratios = append(ratios, cpuPerRequest(theirs)/cpuPerRequest(ours))
		}
	}
	return ratios
}

// Median returns the median of values, or zero if there are none.
func Median(values []float64) float64 {
	if len(values) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func cpuPerRequest(r Result) float64 { return micros(r.CPU) / float64(r.Responses) }

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
