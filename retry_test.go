package sluice

import (
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice/sluice/allocation"
	"github.com/sluice/sluice/codec"
)

type report = allocation.Report

func TestFirstRetryDecision(t *testing.T) {
	type again struct{ replayable, other bool }
	never, always, ifReplayable := again{}, again{true, true}, again{replayable: true}
	for name, tc := range map[string]struct {
		report report
		want   again
	}{
		"answered":                        {report{Progress: codec.Reached, Pooled: true, HasAlternative: true}, never},
		"unsent, pooled":                  {report{Progress: codec.Unsent, Pooled: true}, always},
		"unsent, new":                     {report{Progress: codec.Unsent}, never},
		"unsent, new, another IP":         {report{Progress: codec.Unsent, HasAlternative: true}, always},
		"refused":                         {report{Progress: codec.Refused}, always},
		"turned over":                     {report{Progress: codec.TurnedOver}, always},
		"misdirected":                     {report{Progress: codec.Reached, Misdirected: true}, always},
		"unanswered, pooled":              {report{Progress: codec.Unanswered, Pooled: true}, ifReplayable},
		"unanswered, new":                 {report{Progress: codec.Unanswered}, never},
		"unanswered, new, another IP":     {report{Progress: codec.Unanswered, HasAlternative: true}, ifReplayable},
		"408, pooled":                     {report{Progress: codec.Reached, IdleTimeout: true, Pooled: true}, ifReplayable},
		"408, new":                        {report{Progress: codec.Reached, IdleTimeout: true, HasAlternative: true}, never},
		"cancelled before it was written": {report{Progress: codec.Unsent, Pooled: true, Final: true}, never},
		"cancelled while it waited":       {report{Progress: codec.Unanswered, Pooled: true, Final: true}, never},
	} {
		got := again{new(retryBudget).decide(tc.report, true).again, new(retryBudget).decide(tc.report, false).again}
		if got != tc.want {
			t.Errorf("%s: retried %+v, want %+v", name, got, tc.want)
		}
	}
}

func TestRetryBudget(t *testing.T) {
	const ms = time.Millisecond
	backoff := []time.Duration{0, 0, 20 * ms, 40 * ms, 80 * ms, 160 * ms, 320 * ms}
	refused, turnedOver := report{Progress: codec.Refused}, report{Progress: codec.TurnedOver}
	type spending struct {
		Waits     []time.Duration // one for each retry
		DropsIdle []int           // the retries, counted from 1, that close idle connections
	}
	for name, tc := range map[string]struct {
		cycle []report // repeated until a retry is denied
		want  spending
	}{
		"refusals":                {[]report{refused}, spending{Waits: backoff}},
		"lost pooled connections": {[]report{{Progress: codec.Unanswered, Pooled: true}}, spending{backoff, []int{2, 3, 4, 5, 6, 7}}},
		"lost new connections":    {[]report{{Progress: codec.Unanswered, HasAlternative: true}}, spending{Waits: backoff[:2]}},
		"turnovers":               {[]report{turnedOver}, spending{Waits: make([]time.Duration, 100)}},
		"closed pooled connections": {[]report{{Progress: codec.Unsent, Pooled: true}},
			spending{make([]time.Duration, 100), []int{8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96}}},
		"turnovers between refusals": {[]report{refused, turnedOver},
			spending{Waits: slices.Concat(make([]time.Duration, 4), []time.Duration{20 * ms, 0, 40 * ms, 0, 80 * ms, 0, 160 * ms, 0, 320 * ms, 0})}},
	} {
		var budget retryBudget
		var got spending
		for i := range 1000 {
			v := budget.decide(tc.cycle[i%len(tc.cycle)], true)
			if !v.again {
				break
			}
			if got.Waits = append(got.Waits, v.after); v.dropIdle {
				got.DropsIdle = append(got.DropsIdle, i+1)
			}
		}
		if diff := cmp.Diff(tc.want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
