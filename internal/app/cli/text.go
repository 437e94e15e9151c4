package cli

import (
	"fmt"
	"os"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"golang.org/x/term"
)

func size(bytes int64) string { return humanize.IBytes(uint64(bytes)) }

func number(n int64) string { return humanize.Comma(n) }

func counted(n int64, one, many string) string {
	return number(n) + " " + english.PluralWord(int(n), one, many)
}

func files(n int64) string { return counted(n, "file", "files") }

// percent rounds down, so that 100% means all.
func percent(part, whole int64) string {
	if whole == 0 {
		return "0%"
	}
	return fmt.Sprintf("%d%%", int(float64(part)/float64(whole)*100))
}

func onTerminal() bool { return term.IsTerminal(int(os.Stdout.Fd())) }
