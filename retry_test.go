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
		"answered":                            {report{Progress: codec.Reached, Pooled: true, HasAlternative: true}, never},
		"unsent, pooled":                      {report{Progress: codec.Unsent, Pooled: true}, always},
		"unsent, new":                         {report{Progress: codec.Unsent}, never},
		"unsent, new, another IP":             {report{Progress: codec.Unsent, HasAlternative: true}, always},
		"refused":                             {report{Progress: codec.Refused}, always},
		"nothing is known":                    {report{Pooled: true, HasAlternative: true}, never},
		"HTTP/1.1 required, perhaps too late": {report{Progress: codec.Unanswered, Err: codec.ErrHTTP1Required}, ifReplayable},
		"a configured ping was lost":          {report{Progress: codec.Unanswered, Pooled: true, Err: codec.ErrConnectionLost}, never},
		"turned over":                         {report{Progress: codec.TurnedOver}, always},
		"challenged":                          {report{Progress: codec.Refused, FollowUp: true}, always},
		"busy":                                {report{Progress: codec.Busy}, always},
		"unanswered, pooled":                  {report{Progress: codec.Unanswered, Pooled: true}, ifReplayable},
		"unanswered, new":                     {report{Progress: codec.Unanswered}, never},
		"unanswered, new, another IP":         {report{Progress: codec.Unanswered, HasAlternative: true}, ifReplayable},
		"408, pooled":                         {report{Progress: codec.Reached, IdleTimeout: true, Pooled: true}, ifReplayable},
		"408, new":                            {report{Progress: codec.Reached, IdleTimeout: true, HasAlternative: true}, never},
		"cancelled before it was written":     {report{Progress: codec.Unsent, Pooled: true, Final: true}, never},
		"cancelled while it waited":           {report{Progress: codec.Unanswered, Pooled: true, Final: true}, never},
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
	for name, tc := range map[string]struct {
		cycle []report        // repeated until a retry is denied
		want  []time.Duration // the wait before each retry
	}{
		"refusals":                {[]report{refused}, backoff},
		"lost pooled connections": {[]report{{Progress: codec.Unanswered, Pooled: true}}, backoff},
		"lost new connections":    {[]report{{Progress: codec.Unanswered, HasAlternative: true}}, backoff[:2]},
		"busy": {[]report{{Progress: codec.Busy}},
			slices.Concat(backoff, []time.Duration{640 * ms, 1280 * ms, 2560 * ms, 5120 * ms, 10240 * ms, 20480 * ms, 40960 * ms})},
		"challenges":                {[]report{{Progress: codec.Refused, FollowUp: true}}, make([]time.Duration, 10)},
		"turnovers":                 {[]report{turnedOver}, make([]time.Duration, 100)},
		"closed pooled connections": {[]report{{Progress: codec.Unsent, Pooled: true}}, make([]time.Duration, 100)},
		"turnovers between refusals": {[]report{refused, turnedOver},
			slices.Concat(make([]time.Duration, 4), []time.Duration{20 * ms, 0, 40 * ms, 0, 80 * ms, 0, 160 * ms, 0, 320 * ms, 0})},
	} {
		var budget retryBudget
		var got []time.Duration
		for i := range 1000 {
			v := budget.decide(tc.cycle[i%len(tc.cycle)], true)
			if !v.again {
				break
			}
			got = append(got, v.after)
		}
		if diff := cmp.Diff(tc.want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
