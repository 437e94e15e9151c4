package main

import (
	"fmt"
	"io"
	"strings"
)

// printHeader starts a Markdown table.
func printHeader(w io.Writer, titles ...string) {
	printCells(w, titles...)
	fmt.Fprintln(w, strings.Repeat("|---", len(titles))+"|")
}

func printCells(w io.Writer, cells ...string) {
	fmt.Fprintln(w, "| "+strings.Join(cells, " | ")+" |")
}

// printComparison prints Cistern's figures beside the peers' and the baselines'.
func printComparison(w io.Writer, rows []*row) {
	printHeader(w, "Workload", "Cistern, s", "gcsfuse ÷ Cistern", "rclone ÷ Cistern", "Local disk ÷ Cistern", "Plain download ÷ Cistern",
		"Cistern, CPU s", "Cistern, peak MiB")
	for _, r := range rows {
		printCells(w, r.step, r.seconds(cistern).String(), ratioCell(r, gcsfuse), ratioCell(r, rclone), ratioCell(r, disk), ratioCell(r, download),
			cpuCell(r, cistern), memoryCell(r, cistern))
	}
}

// printSupervision prints the rows that also ran with --supervise.
func printSupervision(w io.Writer, rows []*row) {
	printHeader(w, "Workload", "Time with `--supervise` ÷ without", "CPU s without", "CPU s with", "Peak MiB without", "Peak MiB with")
	for _, r := range rows {
		if ratio := r.ratio(supervised); len(ratio) > 0 {
			printCells(w, r.step, ratio.format(hundredths), cpuCell(r, cistern), cpuCell(r, supervised), memoryCell(r, cistern), memoryCell(r, supervised))
		}
	}
}

// ratioCell is empty for a program that was left out of the row.
func ratioCell(r *row, p program) string {
	ratio := r.ratio(p)
	if len(ratio) == 0 && r.tried[p] {
		return "failed"
	}
	return ratio.String()
}

func cpuCell(r *row, p program) string { return hundredths(r.cpuSeconds(p).median()) }

func memoryCell(r *row, p program) string { return fmt.Sprintf("%.0f", r.peakMiB(p).median()) }
