package h2

import (
	"errors"
	"math"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
)

// maxRefusals in a row make a connection not worth another stream.
const maxRefusals = 2

var errWindowOverflow = errors.New("flow-control window over 2^31-1")

func (r *reader) onSettings(f *http2.SettingsFrame) error {
	c := r.conn
	streamLimit := -1 // unchanged
	if !r.gotSettings {
		r.gotSettings, streamLimit = true, MaxStreams
		c.health.settings.Stop()
	}
	err := r.onControl(func() error {
		if f.IsAck() {
			if !r.gotAck {
				r.gotAck, c.health.rtt, r.decoder.allowedSize = true, c.clock(), c.config.DecoderTableSize
			}
			return nil
		}
		// Only the last window size takes effect, so that a frame full of
		// them does not cost a walk of the streams for each.
		window := c.peerWindow
		err := f.ForeachSetting(func(s http2.Setting) error {
			if err := s.Valid(); err != nil {
				return err
			}
			switch s.ID {
			case http2.SettingEnablePush:
				if s.Val != 0 {
					return protocolError("server set ENABLE_PUSH")
				}
			case http2.SettingMaxConcurrentStreams:
				streamLimit = int(min(s.Val, MaxStreams))
				c.peerStreamLimit = streamLimit
			case http2.SettingMaxFrameSize:
				c.peerFrameSize = int(min(s.Val, maxChunkSize))
			case http2.SettingMaxHeaderListSize:
				c.peerHeadLimit = s.Val
			case http2.SettingHeaderTableSize:
				c.encoder.setPeerTableSize(s.Val)
			case http2.SettingInitialWindowSize:
				window = int64(s.Val)
			}
			return nil
		})
		if err != nil {
			return err
		}
		c.framer.WriteSettingsAck()
		c.queuedReplies++
		return c.setPeerWindowLocked(window)
	})
	if err == nil && streamLimit >= 0 {
		c.owner.SetStreamLimit(streamLimit, 0)
	}
	return err
}

func (c *Conn) setPeerWindowLocked(window int64) error {
	if window == c.peerWindow {
		return nil
	}
	for _, s := range c.streams {
		if s.sendWindow += window - c.peerWindow; s.sendWindow > math.MaxInt32 {
			return connError{http2.ErrCodeFlowControl, errWindowOverflow}
		}
	}
	c.peerWindow = window
	c.canUpload.Broadcast()
	return nil
}

func (c *Conn) onWindowUpdate(f *http2.WindowUpdateFrame) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.updatesOwed > 0 {
		c.updatesOwed--
	} else if err := c.countIdleFrameLocked(); err != nil {
		return err
	}
	c.canUpload.Broadcast()
	if f.StreamID == 0 {
		if c.sendWindow += int64(f.Increment); c.sendWindow > math.MaxInt32 {
			return connError{http2.ErrCodeFlowControl, errWindowOverflow}
		}
		return nil
	}
	s, err := c.streamLocked(f.StreamID)
	if s != nil {
		if s.sendWindow += int64(f.Increment); s.sendWindow > math.MaxInt32 {
			s.rejectLocked(http2.ErrCodeFlowControl, errWindowOverflow)
		}
	}
	return err
}

func (c *Conn) onPingLocked(f *http2.PingFrame) error {
	if !f.IsAck() {
		c.framer.WritePing(true, f.Data)
		c.queuedReplies++
	}
	return nil
}

func (c *Conn) onResetLocked(f *http2.RSTStreamFrame) error {
	s, err := c.streamLocked(f.StreamID)
	if s == nil {
		return err
	}
	// A refusal proves nothing once the server has begun to answer.
	if f.ErrCode == http2.ErrCodeRefusedStream && s.progress != codec.Reached {
		s.progress = codec.Refused
		if c.refusals++; c.refusals >= maxRefusals && (c.config.MayLeaveRefuser == nil || c.config.MayLeaveRefuser()) {
			c.stopLocked(codec.ByServer)
		}
	} else {
		s.progress = codec.Reached
	}
	s.closeLocked(http2.StreamError{StreamID: s.id, Code: f.ErrCode, Cause: codec.ErrFromPeer})
	c.flood = floodMeter{}
	return nil
}

func (c *Conn) onGoAwayLocked(f *http2.GoAwayFrame) error {
	debug := f.DebugData()
	c.goAway = &goAway{lastID: f.LastStreamID, code: f.ErrCode, debug: string(debug[:min(len(debug), 256)])}
	c.stopLocked(codec.ByServer)
	refusal := c.goAway.refusal()
	for id, s := range c.streams {
		if id <= f.LastStreamID {
			continue
		}
		if s.progress != codec.Reached {
			s.progress = refusal.Progress
		}
		s.closeLocked(refusal.Err)
	}
	return nil
}

// onStreamFaultLocked handles a malformed frame that concerns one stream.
func (c *Conn) onStreamFaultLocked(fault http2.StreamError) error {
	s, err := c.streamLocked(fault.StreamID)
	if s != nil {
		s.rejectLocked(fault.Code, errors.New("malformed frame"))
	}
	return err
}
