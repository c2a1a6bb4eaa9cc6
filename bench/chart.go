package main

import (
	"fmt"
	"html"
	"math"
	"strings"

	"github.com/sluice/sluice/internal/load"
)

// The chart's layout, in pixels.
const (
	chartWidth = 760
	chartLeft  = 260 // the names end here and the bars start
	chartRight = 60
	chartTop   = 70
	rowHeight  = 18
)

var barColours = map[load.Protocol]string{h1: "#2b6cb0", h1s: "#2c8a7b", h2: "#7a52b3"}

// chart draws sluice's gain on each workload as a bar, in SVG.
func chart(rows []headlineRow) string {
	most := 1.0
	for _, r := range rows {
		most = max(most, r.of(load.Sluice).Gain, r.goal())
	}
	most = math.Ceil(most)
	x := func(gain float64) float64 { return chartLeft + gain/most*(chartWidth-chartLeft-chartRight) }
	bottom := chartTop + len(rows)*rowHeight

	var svg strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	add(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12" fill="#222">`, chartWidth, bottom+12)
	add(`<rect width="100%%" height="100%%" fill="#fff"/>`)
	add(`<text x="12" y="22" font-size="15" font-weight="bold">sluice: times less client CPU per request than a well-configured net/http</text>`)
	add(`<text x="12" y="40" fill="#555">Longer is better. The dark line is net/http; an orange mark is a target above it.</text>`)
	for gain := 0.0; gain <= most; gain++ {
		add(`<path d="M%.1f %dV%d" stroke="#ddd"/><text x="%.1[1]f" y="%[4]d" text-anchor="middle">%[5]v×</text>`, x(gain), chartTop-4, bottom, chartTop-8, gain)
	}
	for i, r := range rows {
		top, gain := chartTop+i*rowHeight, r.of(load.Sluice).Gain
		add(`<text x="%d" y="%d" text-anchor="end">%s</text>`, chartLeft-8, top+13, html.EscapeString(r.title))
		add(`<rect x="%d" y="%d" width="%.1f" height="%d" fill="%s"/>`, chartLeft, top+3, x(gain)-chartLeft, rowHeight-6, barColours[r.protocol])
		if r.target > 0 {
			add(`<path d="M%.1f %dv%d" stroke="#f08c00" stroke-width="3"/>`, x(r.target), top+1, rowHeight-2)
		}
		add(`<text x="%.1f" y="%d">%s</text>`, x(max(gain, r.goal()))+6, top+13, load.FormatGain(gain))
	}
	add(`<path d="M%.1f %dV%d" stroke="#222"/>`, x(1), chartTop-4, bottom)
	add(`</svg>`)
	return svg.String()
}
