package main

import (
	"fmt"
	"slices"
	"strconv"
)

// closeEnough is how much slower than a peer's best flags other flags may be in the first round, and still run in later rounds.
const closeEnough = 1.15

// round holds each contender's sample of one step.
type round map[contender]sample

// best returns the sample of the fastest of p's choices of flags.
func (r round) best(p program) (best sample, found bool) {
	for c, s := range r {
		if c.program == p && (!found || s.seconds < best.seconds) {
			best, found = s, true
		}
	}
	return best, found
}

// row holds all samples of one step.
type row struct {
	step   string
	rounds []round
	tried  map[program]bool // A program that was tried and has no sample has failed.
}

func newRow(step string, rounds int) *row {
	r := &row{step: step, tried: map[program]bool{}}
	for range rounds {
		r.rounds = append(r.rounds, round{})
	}
	return r
}

func (r *row) add(c contender, round int, s sample) { r.rounds[round][c] = s }

// finalists returns the contenders that were close to their program's best time in the first round of some row.
func finalists(entrants []contender, rows []*row) (kept []contender) {
	for _, c := range entrants {
		if slices.ContainsFunc(rows, func(r *row) bool {
			own, finished := r.rounds[0][c]
			best, _ := r.rounds[0].best(c.program)
			return finished && own.seconds <= closeEnough*best.seconds
		}) {
			kept = append(kept, c)
		}
	}
	return kept
}

// over returns a figure from each round in which p finished. The figure may compare p's best sample with Cistern's.
func (r *row) over(p program, figure func(theirs, ours sample) float64) (s spread) {
	for _, round := range r.rounds {
		if theirs, ok := round.best(p); ok {
			ours, _ := round.best(cistern)
			s = append(s, figure(theirs, ours))
		}
	}
	slices.Sort(s)
	return s
}

// ratio is p's time as a multiple of Cistern's in the same round.
func (r *row) ratio(p program) spread {
	return r.over(p, func(theirs, ours sample) float64 { return theirs.seconds / ours.seconds })
}

func (r *row) seconds(p program) spread {
	return r.over(p, func(s, _ sample) float64 { return s.seconds })
}

func (r *row) cpuSeconds(p program) spread {
	return r.over(p, func(s, _ sample) float64 { return s.cpu.Seconds() })
}

func (r *row) peakMiB(p program) spread {
	return r.over(p, func(s, _ sample) float64 { return s.peakMiB })
}

// spread holds the value of one figure in each round, sorted.
type spread []float64

func (s spread) median() float64 { return (s[(len(s)-1)/2] + s[len(s)/2]) / 2 }

func (s spread) String() string { return s.format(rounded) }

// format gives the median, and the range if there are several values.
func (s spread) format(number func(float64) string) string {
	switch len(s) {
	case 0:
		return ""
	case 1:
		return number(s[0])
	}
	return fmt.Sprintf("%s (%s–%s)", number(s.median()), number(s[0]), number(s[len(s)-1]))
}

// rounded formats x with two significant digits and no exponent.
func rounded(x float64) string {
	x, _ = strconv.ParseFloat(strconv.FormatFloat(x, 'g', 2, 64), 64)
	return strconv.FormatFloat(x, 'f', -1, 64)
}

// hundredths formats x with two decimals, for a ratio that is close to 1.
func hundredths(x float64) string { return strconv.FormatFloat(x, 'f', 2, 64) }
