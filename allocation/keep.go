package allocation

// This file lets a call's next attempt follow a response on the same connection.

import (
	"context"
	"time"

	"github.com/sluice/sluice/codec"
	"github.com/sluice/sluice/pool"
	"github.com/sluice/sluice/route"
	"github.com/sluice/sluice/route/signin"
)

// A Fitter returns a request's head as it suits the connection that an attempt has been given.
type Fitter func(ctx context.Context, head *codec.Request, r route.Route, use signin.Use) (*codec.Request, error)

// use says what the allocation's connection has carried before.
func (a *StreamAllocation) use() signin.Use {
	switch {
	case a.inherited:
		return signin.Continued
	case a.grant.Reused:
		return signin.Reused
	}
	return signin.Unused
}

// AwaitUpload is for a response that turns the request away. It gives the upload
// time to end, since Keep needs the whole request to have gone.
func (a *StreamAllocation) AwaitUpload(connNeeded bool) {
	u := a.upload
	if u == nil || a.info.Multiplexed {
		return
	}
	// Not every peer gets over a long body that it has refused, so no other request should find out.
	a.grant.Conn.Retire(codec.ByClient, nil)
	switch {
	case !connNeeded:
		closedWithin(u.over, grace)
	case u.source == nil || u.hasGetBody:
		u.waitWhileMoving(patience)
	default:
		closedWithin(u.over, patience) // it may be endless, and could not be sent again
	}
}

// Keep is Discard for a response that the next attempt follows up. If its body
// ends in time, that attempt has the same connection.
func (a *StreamAllocation) Keep(connNeeded bool) {
	usable := !a.info.Multiplexed && a.failure() == nil
	if a.upload != nil {
		uploaded, _ := a.upload.status()
		usable = usable && connNeeded && uploaded == written
	}
	if !usable || !a.skipRest(route.DrainTime(connNeeded)) {
		a.fail(codec.ErrBodyClosed, requestFailed)
		return
	}
	if !a.claim(answered, nil) {
		return
	}
	outcome := a.stream.Finish()
	a.kept = outcome.Retire == ""
	if !a.kept {
		a.giveBack(pool.Result{Outcome: outcome, Evidence: a.evidence})
	}
}

// skipRest reports whether it has read the response to its end.
func (a *StreamAllocation) skipRest(limit time.Duration) bool {
	if a.stream.Empty() {
		return true
	}
	rest := a.stream.Skip()
	return rest == codec.RestNone || rest != codec.RestAbandon && a.discardBody(limit)
}

// inherit gives a the connection that the last attempt has kept, if any.
func (a *StreamAllocation) inherit(last *StreamAllocation) {
	if last.kept {
		last.kept = false
		a.inherited = true
		a.grant = last.grant
		a.grant.Reused = true
		a.grant.WasIdle = false
		a.grant.IdleFor = 0
	}
}

// returnKept gives back a connection that was kept for an attempt that never came.
func (a *StreamAllocation) returnKept() {
	if a != nil && a.kept {
		a.kept = false
		a.call.engine.Pool.Release(a.grant, pool.Result{Outcome: codec.Outcome{Retire: codec.Aborted}})
	}
}
