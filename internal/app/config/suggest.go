package config

import (
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// maxExcerpt is the most of the user's text that a message repeats. It is
// above the length of every name.
const maxExcerpt = 120

// excerpt shortens s for a message, and keeps it on one line.
func excerpt(s string) string {
	if len(s) > maxExcerpt {
		s = strings.ToValidUTF8(s[:maxExcerpt], "") + "..."
	}
	return strings.ReplaceAll(s, "\n", "↵")
}

// dashed spells a name without regard to letter case, or to "_" for "-".
func dashed(name string) string { return strings.ReplaceAll(fold(name), "_", "-") }

// closest returns the first of the names fewest edits from word, or "" if all
// are too far to be a slip of the hand.
func closest(word string, names []string, spell func(string) string) string {
	word = dashed(excerpt(word))
	best, limit := "", min(len(word)/3+1, 4)
	for _, name := range names {
		if d := levenshtein.ComputeDistance(word, dashed(spell(name))); d <= limit && d < len(word) {
			best, limit = name, d-1
		}
	}
	return best
}

// nearest returns the name that word was likely meant to be, or "".
func nearest(word string, names []string) string {
	if name := closest(word, names, fold); name != "" {
		return name
	}
	if word == "" {
		return ""
	}
	// People also leave out the start or the end of a long name.
	best, part := "", "-"+dashed(word)+"-"
	for _, name := range names {
		if strings.Contains("-"+dashed(name)+"-", part) && (best == "" || len(name) < len(best)) {
			best = name
		}
	}
	return best
}

// nearestKey returns the key or section that the unknown dotted key was likely
// meant to be, or "".
func nearestKey(key string) string {
	c := known()
	all := slices.Concat(slices.Sorted(maps.Keys(c.byKey)), slices.Sorted(maps.Keys(c.sections)))
	leaf := lastPart(key)
	section := strings.TrimSuffix(key, leaf)
	var siblings, namesakes []string
	for _, k := range all {
		if section+lastPart(k) == k {
			siblings = append(siblings, k)
		}
		if lastPart(k) == dashed(leaf) {
			namesakes = append(namesakes, k)
		}
	}
	if len(namesakes) == 1 { // the right key in the wrong section
		return namesakes[0]
	}
	if o := c.byFlag[dashed(leaf)]; o.key != "" { // the flag's name for the key's
		return o.key
	}
	if k := closest(leaf, siblings, lastPart); k != "" {
		return k
	}
	if k := closest(key, all, fold); k != "" {
		return k
	}
	return closest(leaf, all, lastPart)
}

func lastPart(key string) string { return key[strings.LastIndexByte(key, '.')+1:] }
