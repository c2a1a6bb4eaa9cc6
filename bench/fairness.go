package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/load"
)

const (
	quietStreams = 20
	slowUploads  = 16
)

var (
	farFigures   = []figure{{fmt.Sprintf("200 MB download, %v round trip", relayRoundTrip), "%.2f s"}}
	quietFigures = []figure{{fmt.Sprintf("20 MB download beside %d quiet streams, %v round trip", quietStreams, relayRoundTrip), "%.2f s"}}
	postFigures  = []figure{{fmt.Sprintf("small POST behind %d uploads to a slow server: median", slowUploads), "%.1f ms"}, {"the same: slowest", "%.1f ms"}}
)

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// timeFetch returns how long fetch takes.
func timeFetch(transport http.RoundTripper, url string, body []byte, replySize int) (time.Duration, error) {
	start := time.Now()
	err := fetch(transport, url, body, replySize)
	return time.Since(start), err
}

// farDownload times a download through the delaying relay, on a connection
// that has carried one small response.
func farDownload(_ context.Context, t *trial) ([]float64, error) {
	defer t.profile()()
	addr := t.rig.relay.Distant[t.rig.nginx[t.protocol]]
	if err := fetch(t.transport, t.url(addr, smallReply), nil, small); err != nil {
		return nil, err
	}
	took, err := timeFetch(t.transport, t.url(addr, hugeReply), nil, hugeReply.size)
	return []float64{took.Seconds()}, err
}

// downloadAfterQuietStreams times a distant download on a connection whose
// other streams have each delivered some data and stay open, as watches do.
func downloadAfterQuietStreams(ctx context.Context, t *trial) ([]float64, error) {
	addr := t.rig.relay.Distant[t.rig.goServer[t.protocol]]
	if err := fetch(t.transport, t.url(addr, smallReply), nil, small); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel() // ends the quiet streams
	start := resource{plain, 300 * kB}
	_, err := inParallel(quietStreams, func() error {
		resp, err := t.openAndRead(ctx, t.url(addr, start)+load.QuietQuery, start.size)
		if err == nil {
			go func() {
				defer resp.Body.Close()
				resp.Body.Read(make([]byte, 1)) // a watch waits in Read
			}()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	took, err := timeFetch(t.transport, t.url(addr, largeReply), nil, largeReply.size)
	return []float64{took.Seconds()}, err
}

// postBehindUploads times small POSTs on a connection whose send window is
// used up by uploads that the server takes slowly.
func postBehindUploads(ctx context.Context, t *trial) ([]float64, error) {
	url := t.url(t.rig.goServer[t.protocol], smallReply)
	if err := fetch(t.transport, url, nil, small); err != nil {
		return nil, err
	}
	upload := load.Payload(2 * mB)
	uploaded := make(chan error, 1)
	go func() {
		_, err := inParallel(slowUploads, func() error { return fetch(t.transport, url+load.SlowQuery, upload, small) })
		uploaded <- err
	}()
	post := load.Payload(512)
	var waits []float64
	for {
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case err := <-uploaded:
			if err != nil || len(waits) == 0 {
				return nil, errors.Join(errors.New("no POST was timed behind whole uploads"), err)
			}
			return []float64{load.Median(waits), slices.Max(waits)}, nil
		case <-time.After(50 * time.Millisecond):
		}
		took, err := timeFetch(t.transport, url, post, small)
		if err != nil {
			return nil, err
		}
		waits = append(waits, milliseconds(took))
	}
}
