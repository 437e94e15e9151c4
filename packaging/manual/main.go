// Command manual prints the man page, from the program's own commands and option table.
package main

import (
	_ "embed" // for the page's prose
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cistern-fs/cistern/internal/app/cli"
	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/mount"
)

//go:embed cistern.1.in
var page string

var escape = strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`).Replace

func main() {
	root := cli.NewCommand(nil, mount.Hooks{})
	var commands strings.Builder
	describe(&commands, root.Commands())
	fmt.Print(strings.NewReplacer(
		"{{.Commands}}\n", commands.String(),
		"{{.Options}}\n", config.ManOptions(),
		"{{.Examples}}", escape(root.Example),
	).Replace(page))
}

func describe(b *strings.Builder, commands []*cobra.Command) {
	for _, c := range commands {
		if c.HasSubCommands() {
			describe(b, c.Commands())
			continue
		}
		fmt.Fprintf(b, ".TP\n.B %s\n%s.\n", escape(c.UseLine()), escape(c.Short))
		if c.Name() == "mount" { // its flags have a section of their own
			continue
		}
		c.Flags().VisitAll(func(f *pflag.Flag) {
			value, usage := pflag.UnquoteUsage(f)
			fmt.Fprintf(b, ".RS\n.TP\n\\fB\\-\\-%s\\fR \\fI%s\\fR\n%s\n.RE\n", escape(f.Name), value, escape(usage))
		})
	}
}
