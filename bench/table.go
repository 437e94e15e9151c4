package main

import (
	"fmt"
	"io"
	"slices"
	"strconv"
)

var compared = []program{gcsfuse, rclone, disk, download}

// row holds a step's best sample for each round and program.
type row struct {
	step   string
	rounds []map[program]sample
}

func newRow(step string, rounds int) *row {
	r := &row{step: step}
	for range rounds {
		r.rounds = append(r.rounds, map[program]sample{})
	}
	return r
}

func (r *row) add(p program, round int, s sample) {
	if other, ok := r.rounds[round][p]; !ok || s.seconds < other.seconds {
		r.rounds[round][p] = s
	}
}

// spread holds the value of one figure in each round, sorted.
type spread []float64

func (s spread) median() float64 { return (s[(len(s)-1)/2] + s[len(s)/2]) / 2 }

func (s spread) String() string {
	if len(s) == 0 {
		return ""
	}
	return fmt.Sprintf("%s (%s–%s)", rounded(s.median()), rounded(s[0]), rounded(s[len(s)-1]))
}

// rounded formats x with two significant digits and no exponent.
func rounded(x float64) string {
	x, _ = strconv.ParseFloat(strconv.FormatFloat(x, 'g', 2, 64), 64)
	return strconv.FormatFloat(x, 'f', -1, 64)
}

// over returns a figure from each round in which p finished.
func (r *row) over(p program, figure func(own, theirs sample) float64) (s spread) {
	for _, round := range r.rounds {
		if theirs, ok := round[p]; ok {
			s = append(s, figure(round[cistern], theirs))
		}
	}
	slices.Sort(s)
	return s
}

// ratio is p's time as a multiple of Cistern's in the same round.
func (r *row) ratio(p program) spread {
	return r.over(p, func(own, theirs sample) float64 { return theirs.seconds / own.seconds })
}

func printTable(w io.Writer, rows []*row) {
	fmt.Fprintln(w, "| Workload | Cistern, s | gcsfuse ÷ Cistern | rclone ÷ Cistern | Local disk ÷ Cistern | Plain download ÷ Cistern | Cistern, CPU s | Cistern, peak MiB |")
	fmt.Fprintln(w, "|---|---|---|---|---|---|---|---|")
	for _, r := range rows {
		fmt.Fprintf(w, "| %s | %s |", r.step, r.over(cistern, func(own, _ sample) float64 { return own.seconds }))
		for _, p := range compared {
			fmt.Fprintf(w, " %s |", r.ratio(p))
		}
		fmt.Fprintf(w, " %.2f | %.0f |\n", r.over(cistern, func(own, _ sample) float64 { return own.cpu.Seconds() }).median(),
			r.over(cistern, func(own, _ sample) float64 { return own.peakMiB }).median())
	}
}
