package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
)

const (
	chartWidth, chartTop = 1000, 64
	barHeight, rowHeight = 11, 32
	// The axis is logarithmic, and parity is the x coordinate of the ratio 1. The rows' names are to its left.
	parity, perDecade = 500, 200
)

var chartPeers = []struct {
	program
	colour string
}{{gcsfuse, "#1f6fb2"}, {rclone, "#d9822b"}}

func position(ratio float64) float64 {
	return parity + perDecade*math.Log10(min(max(ratio, 0.35), 200))
}

// chart draws each other program's median ratio as a bar, and its range as a line at the bar's end.
func chart(rows []*row) []byte {
	var b bytes.Buffer
	bottom := chartTop + len(rows)*rowHeight
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n", chartWidth, bottom+28)
	b.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	b.WriteString(`<text x="12" y="22" font-size="15" font-weight="bold">Each program's time as a multiple of Cistern's, on a simulated network</text>` + "\n")
	for i, p := range chartPeers {
		fmt.Fprintf(&b, `<text x="%d" y="44" fill="%s" font-weight="bold">■ %s</text>`+"\n", 12+90*i, p.colour, p.program)
	}
	for _, tick := range []float64{0.5, 1, 2, 5, 10, 20, 50, 100} {
		fmt.Fprintf(&b, `<path d="M%.0[1]f %[2]dV%[3]d" stroke="#ddd"/><text x="%.0[1]f" y="%[4]d" text-anchor="middle">%[5]g×</text>`+"\n",
			position(tick), chartTop-6, bottom, bottom+16, tick)
	}
	for i, r := range rows {
		y := chartTop + i*rowHeight
		fmt.Fprintf(&b, `<text x="12" y="%d">%s</text>`+"\n", y+barHeight+4, html.EscapeString(r.step))
		for _, p := range chartPeers {
			if s := r.ratio(p.program); len(s) > 0 {
				fmt.Fprintf(&b, `<path d="M%d %dH%.1f" stroke="%s" stroke-width="%d"/>`, parity, y+barHeight/2, position(s.median()), p.colour, barHeight)
				fmt.Fprintf(&b, `<path d="M%.1f %dH%.1f" stroke="black"/>`, position(s[0]), y+barHeight/2, position(s[len(s)-1]))
				fmt.Fprintf(&b, `<text x="%.0f" y="%d" font-size="10">%s×</text>`+"\n", max(position(s[len(s)-1]), parity)+4, y+barHeight-2, rounded(s.median()))
			}
			y += barHeight + 1
		}
	}
	b.WriteString("</svg>\n")
	return b.Bytes()
}
