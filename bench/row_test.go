package main

import (
	"encoding/xml"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	ours           = contender{cistern, plain}
	withSupervisor = contender{supervised, plain}
	gcsfusePlain   = contender{gcsfuse, plain}
	gcsfuseTuned   = contender{gcsfuse, tuned}
	gcsfuseKernel  = contender{gcsfuse, kernelReader}
	rclonePlain    = contender{rclone, plain}
)

// rowOf gives every sample one CPU second and ten MiB for each of its seconds.
func rowOf(name string, rounds ...map[contender]float64) *row {
	r := newRow(name, len(rounds))
	for i, times := range rounds {
		for c, seconds := range times {
			r.add(c, i, sample{seconds: seconds, usage: usage{peakMiB: 10 * seconds, cpu: time.Duration(seconds * float64(time.Second))}})
		}
	}
	return r
}

func TestRatioComparesThePeersBestFlagsWithinEachRound(t *testing.T) {
	r := rowOf("read",
		map[contender]float64{ours: 1, gcsfusePlain: 9, gcsfuseTuned: 4},
		map[contender]float64{ours: 2, gcsfusePlain: 6, gcsfuseTuned: 8},
		map[contender]float64{ours: 4})
	if got, want := r.ratio(gcsfuse), (spread{3, 4}); !slices.Equal(got, want) {
		t.Errorf("the ratios are %v, want %v", got, want)
	}
}

func TestFinalistsAreCloseToTheirProgramsBestInSomeRow(t *testing.T) {
	gcsfuseDirect, failing := contender{gcsfuse, direct}, contender{rclone, tuned}
	rows := []*row{
		rowOf("first", map[contender]float64{ours: 1, gcsfusePlain: 5, gcsfuseTuned: 4, gcsfuseKernel: 2, gcsfuseDirect: 2.1, rclonePlain: 50}),
		rowOf("later", map[contender]float64{ours: 1, gcsfusePlain: 5, gcsfuseTuned: 3, gcsfuseDirect: 9, rclonePlain: 50}),
	}
	got := finalists([]contender{ours, gcsfusePlain, gcsfuseTuned, gcsfuseKernel, gcsfuseDirect, rclonePlain, failing}, rows)
	if want := []contender{ours, gcsfuseTuned, gcsfuseKernel, gcsfuseDirect, rclonePlain}; !slices.Equal(got, want) {
		t.Errorf("the finalists are %v, want %v", got, want)
	}
}

func TestTables(t *testing.T) {
	read := rowOf("read",
		map[contender]float64{ours: 1, withSupervisor: 1.04, gcsfusePlain: 123},
		map[contender]float64{ours: 2, withSupervisor: 2, gcsfusePlain: 1},
		map[contender]float64{ours: 4, withSupervisor: 4.4, gcsfusePlain: 8})
	read.tried[rclone] = true
	rows := []*row{read, rowOf("write", map[contender]float64{ours: 0.5, {program: disk}: 0.125})}
	var got strings.Builder
	printComparison(&got, rows)
	printSupervision(&got, rows)
	want := "| Workload | Cistern, s | gcsfuse ÷ Cistern | rclone ÷ Cistern | Local disk ÷ Cistern | Plain download ÷ Cistern | Cistern, CPU s | Cistern, peak MiB |\n" +
		"|---|---|---|---|---|---|---|---|\n" +
		"| read | 2 (1–4) | 2 (0.5–120) | failed |  |  | 2.00 | 20 |\n" +
		"| write | 0.5 |  |  | 0.25 |  | 0.50 | 5 |\n" +
		"| Workload | Time with `--supervise` ÷ without | CPU s without | CPU s with | Peak MiB without | Peak MiB with |\n" +
		"|---|---|---|---|---|---|\n" +
		"| read | 1.04 (1.00–1.10) | 2.00 | 2.00 | 20 | 20 |\n"
	if got.String() != want {
		t.Errorf("got:\n%swant:\n%s", &got, want)
	}
}

func TestChartShowsTheTablesRatios(t *testing.T) {
	var svg struct {
		Texts []string `xml:"text"`
	}
	err := xml.Unmarshal(chart([]*row{rowOf("read & write", map[contender]float64{ours: 2, gcsfusePlain: 7, rclonePlain: 0.2})}), &svg)
	if err != nil {
		t.Fatal(err)
	}
	if got, want := svg.Texts[len(svg.Texts)-3:], []string{"read & write", "3.5×", "0.1×"}; !slices.Equal(got, want) {
		t.Errorf("the row's labels are %q, want %q", got, want)
	}
}
