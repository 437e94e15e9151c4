package cli

import (
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

func say(c *cobra.Command, text string) error {
	_, err := fmt.Fprintln(c.OutOrStdout(), logging.Printable(text))
	return err
}

func warn(c *cobra.Command, text string) { printWarning(c.ErrOrStderr(), text) }

func printWarning(to io.Writer, text string) {
	fmt.Fprintln(to, "cistern: warning:", logging.Printable(text))
}

func printJSON[T any](c *cobra.Command, value T) error {
	return logging.NewJSONEncoder(c.OutOrStdout()).Encode(value)
}

// printTable escapes each cell, and aligns the columns.
func printTable(c *cobra.Command, rows [][]string) error {
	table := tabwriter.NewWriter(c.OutOrStdout(), 0, 0, 2, ' ', 0)
	for _, cells := range rows {
		for i, cell := range cells {
			cells[i] = logging.Printable(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

func objectURL(bucket, name string) string {
	return config.ObjectURL{Bucket: bucket, Name: name}.String()
}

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
