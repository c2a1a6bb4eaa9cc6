package h2

import (
	"cmp"
	"fmt"
	"math"

	"golang.org/x/net/http2"

	"github.com/sluice/sluice/codec"
)

const (
	// maxRefusals in a row make a connection not worth another stream.
	maxRefusals = 2
	// maxReplies bounds the memory that answers take while the server reads none of them.
	maxReplies = 50_000
	// maxDebugData is how much of a GOAWAY's text goes into errors.
	maxDebugData = 256
)

// peerSettings is what the server's SETTINGS frames have said.
type peerSettings struct {
	received, acknowledged int64 // frames

	streamLimit int
	frameSize   int
	headLimit   int64    // zero means none
	window      int64    // the send window that streams start with
	tableSizes  []uint32 // of the frames not yet acknowledged: the least and the last
}

// onControl handles a frame that is no part of a response.
func (r *reader) onControl(frame http2.Frame) error {
	c := r.conn
	switch f := frame.(type) {
	case *http2.RSTStreamFrame:
		c.countError("recv_rststream_" + f.ErrCode.String())
	case *http2.GoAwayFrame:
		if f.ErrCode != http2.ErrCodeNo {
			c.countError("recv_goaway_" + f.ErrCode.String())
		}
	}

	c.mu.Lock()
	defer c.unlock()
	switch f := frame.(type) {
	case *http2.SettingsFrame:
		if !f.IsAck() {
			return c.onSettingsLocked(f)
		}
		r.decoder.allowedSize = c.config.DecoderTableSize
		c.health.gotSettingsAck(c.clock())
	case *http2.PingFrame:
		if !f.IsAck() {
			c.framer.WritePing(true, f.Data)
			return c.countReplyLocked()
		}
		c.health.gotPingAck()
	case *http2.WindowUpdateFrame:
		return c.onWindowUpdateLocked(f)
	case *http2.RSTStreamFrame:
		c.onResetLocked(f)
	case *http2.GoAwayFrame:
		c.onGoAwayLocked(f)
	case *http2.PushPromiseFrame:
		return protocolError("PUSH_PROMISE, though push is disabled")
	}
	return nil
}

func (c *Conn) countReplyLocked() error {
	c.replies++
	if c.replies > maxReplies {
		why := fmt.Errorf("server sent too many PING and SETTINGS frames without reading the replies (over %d)", maxReplies)
		return connError{http2.ErrCodeEnhanceYourCalm, why}
	}
	return nil
}

func (c *Conn) onSettingsLocked(f *http2.SettingsFrame) error {
	peer := &c.peer
	oldWindow := peer.window
	for i := range f.NumSettings() {
		setting := f.Setting(i)
		if err := setting.Valid(); err != nil {
			return err
		}
		switch setting.ID {
		case http2.SettingMaxConcurrentStreams:
			peer.streamLimit = int(min(setting.Val, maxStreams))
		case http2.SettingMaxFrameSize:
			peer.frameSize = int(setting.Val)
		case http2.SettingMaxHeaderListSize:
			peer.headLimit = int64(setting.Val)
		case http2.SettingInitialWindowSize:
			peer.window = int64(setting.Val)
		case http2.SettingHeaderTableSize:
			least := setting.Val
			if len(peer.tableSizes) > 0 {
				least = min(least, peer.tableSizes[0])
			}
			peer.tableSizes = []uint32{least, setting.Val}
		}
	}
	peer.received++
	if peer.window > oldWindow {
		for _, s := range c.streams {
			if s.sendWindowLocked() > math.MaxInt32 {
				return connError{http2.ErrCodeFlowControl, errWindowOverflow}
			}
			s.scheduleLocked()
		}
	}
	return c.countReplyLocked()
}

func (c *Conn) onWindowUpdateLocked(f *http2.WindowUpdateFrame) error {
	if f.StreamID == 0 {
		c.outflow.window += int64(f.Increment)
		if c.outflow.window > math.MaxInt32 {
			return connError{http2.ErrCodeFlowControl, errWindowOverflow}
		}
		return nil
	}
	s := c.streams[f.StreamID]
	if s == nil {
		return nil
	}
	s.outflow.granted += int64(f.Increment)
	if s.sendWindowLocked() > math.MaxInt32 {
		s.rejectLocked(http2.ErrCodeFlowControl, errWindowOverflow)
	}
	s.scheduleLocked()
	return nil
}

func (c *Conn) onResetLocked(f *http2.RSTStreamFrame) {
	s := c.streams[f.StreamID]
	if s == nil {
		return
	}
	switch {
	case s.progress == codec.Reached:
		// A refusal proves nothing once the server has begun to answer.
	case f.ErrCode == http2.ErrCodeHTTP11Required:
		s.progress = codec.Refused
	case f.ErrCode == http2.ErrCodeRefusedStream && c.active > c.peer.streamLimit:
		// It was sent before the limit was known. The owner keeps to it from now on.
		s.progress = codec.Refused
	case f.ErrCode == http2.ErrCodeRefusedStream:
		s.progress = codec.Busy
		c.refusals++
		if c.refusals >= maxRefusals {
			c.drainLocked(codec.ByServer)
		}
	default:
		s.progress = codec.Reached
	}
	s.closeLocked(withCode(http2.StreamError{StreamID: s.id, Code: f.ErrCode, Cause: codec.ErrFromPeer}, f.ErrCode))
}

func (c *Conn) onGoAwayLocked(f *http2.GoAwayFrame) {
	debug := f.DebugData()
	news := &goAway{lastID: f.LastStreamID, code: f.ErrCode, debug: string(debug[:min(len(debug), maxDebugData)])}
	if earlier := c.goAway; earlier != nil {
		// A later frame may lower the last ID, but the first complaint is the cause.
		news.code = cmp.Or(earlier.code, news.code)
		news.debug = cmp.Or(earlier.debug, news.debug)
	}
	c.goAway = news
	c.drainLocked(codec.ByServer)
	refusal := news.refusal()
	c.eachStreamLocked(func(s *stream) {
		if s.state != idle && s.id <= news.lastID {
			return
		}
		if s.progress != codec.Reached {
			s.progress = refusal.Progress
		}
		s.closeLocked(refusal.Err)
	})
}

// onStreamFault handles a malformed frame that concerns one stream.
func (c *Conn) onStreamFault(fault http2.StreamError) {
	c.mu.Lock()
	defer c.unlock()
	if s := c.streams[fault.StreamID]; s != nil {
		s.rejectLocked(fault.Code, errMalformedFrame)
	}
}
