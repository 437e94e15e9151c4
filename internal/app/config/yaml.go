package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	// maxFileSize is a hundred times a file that sets every option.
	maxFileSize = 1 * mib
	// maxExpansion bounds the work on a file whose aliases multiply or loop.
	// Each visit to a node costs nodeCost and the length of its text.
	maxExpansion = 2 * maxFileSize
	nodeCost     = 256
)

// readFile returns the settings in a YAML file.
func readFile(path string) ([]setting, error) {
	data, err := readAtMost(path, maxFileSize+1)
	if err != nil {
		var pathErr *fs.PathError
		if errors.As(err, &pathErr) {
			err = pathErr.Err
		}
		return nil, fmt.Errorf("cannot read the config file %s: %w; check the path given to --config-file", path, err)
	}
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("the config file %s is larger than 1 MiB; check the path given to --config-file", path)
	}
	return parseYAML(path, data)
}

func readAtMost(path string, n int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return io.ReadAll(io.LimitReader(f, n))
}

// document gathers the settings of one file. It walks the YAML nodes itself,
// to keep their lines and to read each scalar as the text that was written.
type document struct {
	path     string
	spent    int
	lines    map[string]int // where each key was set
	settings []setting
}

// entry is a key, in lower case, with its value.
type entry struct {
	name       string
	key, value *yaml.Node
}

func parseYAML(path string, data []byte) ([]setting, error) {
	d := &document{path: path, lines: map[string]int{}}
	found := false
	for dec := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var doc yaml.Node
		switch err := dec.Decode(&doc); {
		case errors.Is(err, io.EOF):
			return d.settings, nil
		case err != nil:
			return nil, fmt.Errorf("%s: %s; the file must be valid YAML, in UTF-8 and indented with spaces",
				path, excerpt(strings.TrimPrefix(err.Error(), "yaml: ")))
		case len(doc.Content) == 0 || isNull(doc.Content[0]):
			continue
		case found:
			return nil, d.errorf(&doc, `a second YAML document starts here; remove the "---" to make them one`)
		}
		found = true
		if err := d.section("", doc.Content[0]); err != nil {
			return nil, err
		}
	}
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

func (d *document) place(n *yaml.Node) string { return fmt.Sprintf("%s: line %d: ", d.path, n.Line) }

func (d *document) errorf(n *yaml.Node, format string, args ...any) error {
	return errors.New(d.place(n) + fmt.Sprintf(format, args...))
}

// visit follows an alias, and charges for the node.
func (d *document) visit(n *yaml.Node) (*yaml.Node, error) {
	target := n
	if n.Kind == yaml.AliasNode {
		target = n.Alias
	}
	d.spent += nodeCost + len(target.Value)
	if d.spent > maxExpansion {
		return nil, d.errorf(n, "the file expands to too many values; write them out once, without aliases")
	}
	return target, nil
}

// section reads the keys of n, whose dotted names start with prefix.
func (d *document) section(prefix string, n *yaml.Node) error {
	entries, err := d.entries(prefix, n)
	if err != nil {
		return err
	}
	for _, e := range entries {
		key := prefix + e.name
		if o, ok := known().byKey[key]; ok {
			err = d.option(o, e)
		} else if known().sections[key] {
			err = d.section(key+".", e.value)
		} else {
			err = d.unknown(key, e)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// entries lists a mapping with its merge keys applied: the mapping's own keys
// win, and then those merged first.
func (d *document) entries(prefix string, at *yaml.Node) ([]entry, error) {
	n, err := d.visit(at)
	if err != nil || isNull(n) {
		return nil, err
	}
	if n.Kind != yaml.MappingNode {
		if prefix == "" {
			return nil, d.errorf(at, `expected lines of the form "key: value", with a space after the colon`)
		}
		return nil, d.errorf(at, `%s is a section; put indented "key: value" lines under it`, strings.TrimSuffix(prefix, "."))
	}
	var entries []entry
	var merges []*yaml.Node
	lines := map[string]int{}
	for i := 0; i+1 < len(n.Content); i += 2 {
		key, err := d.visit(n.Content[i])
		if err != nil {
			return nil, err
		}
		e := entry{fold(key.Value), n.Content[i], n.Content[i+1]}
		if key.ShortTag() == "!!merge" {
			merges = append(merges, e.value)
			continue
		}
		if line, ok := lines[e.name]; ok {
			return nil, d.duplicate(prefix+e.name, e, line)
		}
		lines[e.name] = e.key.Line
		entries = append(entries, e)
	}
	for _, merge := range merges {
		mappings, err := d.items(merge)
		if err != nil {
			return nil, err
		}
		for _, mapping := range mappings {
			merged, err := d.entries(prefix, mapping)
			if err != nil {
				return nil, err
			}
			for _, e := range merged {
				if _, ok := lines[e.name]; !ok {
					lines[e.name] = e.key.Line
					entries = append(entries, e)
				}
			}
		}
	}
	return entries, nil
}

// items returns the members of a sequence, or any other node alone.
func (d *document) items(at *yaml.Node) ([]*yaml.Node, error) {
	n, err := d.visit(at)
	if err != nil {
		return nil, err
	}
	if n.Kind == yaml.SequenceNode {
		return n.Content, nil
	}
	return []*yaml.Node{at}, nil
}

// option records the value of e. A null leaves the option unset.
func (d *document) option(o option, e entry) error {
	if line, ok := d.lines[o.key]; ok {
		return d.duplicate(o.key, e, line)
	}
	d.lines[o.key] = e.key.Line

	items, want := []*yaml.Node{e.value}, "a single value"
	if o.value.kind == kindList {
		var err error
		if items, err = d.items(e.value); err != nil {
			return err
		}
		want = "a list of words"
	}
	var texts []string
	for _, item := range items {
		n, err := d.visit(item)
		switch {
		case err != nil:
			return err
		case n.Kind != yaml.ScalarNode:
			return d.errorf(e.key, "%s takes %s; if this is meant as text, put it in quotes", o.key, want)
		case !isNull(n):
			// A block scalar ends in a line break that nobody means.
			texts = append(texts, strings.TrimRight(n.Value, "\n"))
		}
	}
	if texts != nil {
		d.settings = append(d.settings, setting{o.flag, strings.Join(texts, ","), o.key, d.place(e.key)})
	}
	return nil
}

func (d *document) duplicate(key string, e entry, first int) error {
	return d.errorf(e.key, "%q is already set on line %d; keep only one", excerpt(key), first)
}

func (d *document) unknown(key string, e entry) error {
	likely := nearestKey(key)
	switch leaf := lastPart(likely); {
	case likely == "":
		return d.errorf(e.key, "unknown key %q; remove it, or look it up in docs/configuration.md", excerpt(key))
	case leaf != lastPart(key):
		return d.errorf(e.key, "unknown key %q; did you mean %s?", excerpt(key), likely)
	case leaf == likely:
		return d.errorf(e.key, "unknown key %q; %s belongs at the top level, without indentation", excerpt(key), leaf)
	default:
		return d.errorf(e.key, "unknown key %q; %s belongs under %s", excerpt(key), leaf, strings.TrimSuffix(likely, "."+leaf))
	}
}
