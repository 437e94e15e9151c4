package config

import (
	"cmp"
	_ "embed" // for the prose of the reference page
	"fmt"
	"maps"
	"slices"
	"strings"
)

//go:embed reference.md.in
var referencePage string

// Reference returns the reference page, in Markdown.
func Reference() string {
	var presets, groups, others strings.Builder
	for _, name := range slices.Sorted(maps.Keys(profiles)) {
		fmt.Fprintf(&presets, "| `%s` | %s |\n", name, presetList(profiles[name]))
	}
	for _, g := range honouredGroups(new(draft)) {
		fmt.Fprintf(&groups, "\n### %s\n\n| Flag and YAML key | Type | Default | Meaning |\n|---|---|---|---|\n", g.title)
		for _, o := range g.options {
			def := o.shown
			if def == "" && o.def != "" {
				def = codeList(o.def)
			}
			fmt.Fprintf(&groups, "| %s | %s | %s | %s |\n", o.nameCell(), o.value.kind, def, o.help)
		}
	}
	for _, o := range known().options {
		if o.class != honoured {
			fmt.Fprintf(&others, "| %s | %s | %s |\n", o.nameCell(), o.class, o.help)
		}
	}
	return strings.NewReplacer(
		"{{.KernelWords}}", codeList(kernelWords...),
		"{{.MountCommandWords}}", codeList(mountCommandWords...),
		"{{.EveryProfile}}", presetList(everyProfile),
		"{{.Profiles}}", presets.String(),
		"{{.Honoured}}", groups.String(),
		"{{.Others}}\n", others.String(),
	).Replace(referencePage)
}

func codeList(words ...string) string { return "`" + strings.Join(words, "`, `") + "`" }

func presetList(presets []preset) string {
	var flags []string
	for _, p := range presets {
		flags = append(flags, "--"+p.flag+"="+p.text)
	}
	return codeList(flags...)
}

func (o option) nameCell() string {
	cell := codeList(o.spelling())
	if o.own {
		cell += " †"
	}
	if o.key != "" {
		cell += "<br>" + codeList(o.key)
	}
	return cell
}

// ManOptions returns the honoured options in roff, as subsections for the
// OPTIONS section of a man page.
func ManOptions() string {
	escape := strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`).Replace
	var b strings.Builder
	for _, g := range honouredGroups(new(draft)) {
		fmt.Fprintf(&b, ".SS %s\n", g.title)
		for _, o := range g.options {
			fmt.Fprintf(&b, ".TP\n\\fB%s\\fR", escape(o.spelling()))
			if o.value.kind != kindBool {
				fmt.Fprintf(&b, " \\fI%s\\fR", o.value.kind)
			}
			fmt.Fprintf(&b, "\n%s\n", escape(o.plainHelp()))
			if def := cmp.Or(o.shown, o.def); def != "" {
				fmt.Fprintf(&b, "Default: %s.\n", escape(def))
			}
			if o.key != "" {
				fmt.Fprintf(&b, "YAML key: \\fB%s\\fR.\n", escape(o.key))
			}
		}
	}
	return b.String()
}
