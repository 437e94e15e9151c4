package pager

import (
	"math/big"
	"slices"
	"strings"
)

const (
	// minSample is the fewest names from which their density can be told.
	minSample = 100
	// A range is meant to hold this share of a page, so that few need a second request.
	fillPercent = 85
	// digitsPastPrefix is how many characters after the names' common prefix count.
	digitsPastPrefix = 8
)

// alphabets are what counters and hashes are written in, narrowest first.
var alphabets = []string{
	"0123456789",
	"0123456789abcdef",
	"0123456789ABCDEF",
	"0123456789abcdefghijklmnopqrstuvwxyz",
	"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz",
}

// extrapolate guesses up to count names that follow the sorted sample, evenly and in order. It reads
// names as numbers whose digits are their letters and numerals. A poor guess costs only requests.
func extrapolate(sample []string, count int) (cuts []string) {
	first, last := sample[0], sample[len(sample)-1]
	n := newNotation(sample)
	step := new(big.Int).Sub(n.value(last), n.value(first))
	step.Mul(step, big.NewInt(fillPercent))
	step.Div(step, big.NewInt(100))
	value := n.value(last)
	for previous := last; len(cuts) < count; previous = cuts[len(cuts)-1] {
		value.Add(value, step)
		cut, fits := n.name(value)
		if !fits || cut <= previous {
			break
		}
		cuts = append(cuts, cut)
	}
	return cuts
}

// notation says which positions of a name are digits. The others keep the pattern's characters.
type notation struct {
	pattern   string
	positions []int
	alphabets []string
}

func newNotation(sample []string) notation {
	first, last := sample[0], sample[len(sample)-1]
	common := 0
	for common < len(first) && first[common] == last[common] {
		common++
	}
	// The cuts must stay valid UTF-8, so the pattern ends before the first other character that varies.
	end := common
	for end < min(len(last), common+digitsPastPrefix) && last[end] < 0x80 {
		end++
	}
	n := notation{pattern: strings.ToValidUTF8(last[:end], "")}
	leading := ""
	for i := len(n.pattern) - 1; i >= 0; i-- {
		alphabet := alphabetAt(sample, i)
		switch {
		case i < common && !strings.Contains(leading, last[i:i+1]): // A counter carries only into its own kind of digit.
			continue
		case i < common:
			alphabet = leading
		case alphabet == "":
			continue
		case len(leading) > len(alphabet) && strings.HasPrefix(leading, alphabet): // A leading digit has not shown all its values.
			alphabet = leading
		}
		leading = alphabet
		n.positions, n.alphabets = append(n.positions, i), append(n.alphabets, alphabet)
	}
	slices.Reverse(n.positions)
	slices.Reverse(n.alphabets)
	return n
}

// alphabetAt returns the narrowest alphabet for one position of the names, or "" if all have the same there.
func alphabetAt(sample []string, position int) string {
	var seen []byte
	for _, name := range sample {
		if position < len(name) && !slices.Contains(seen, name[position]) {
			seen = append(seen, name[position])
		}
	}
	widest := alphabets[len(alphabets)-1]
	seen = slices.DeleteFunc(seen, func(c byte) bool { return strings.IndexByte(widest, c) < 0 })
	if len(seen) < 2 {
		return ""
	}
	narrowest := slices.IndexFunc(alphabets, func(alphabet string) bool { return strings.Trim(string(seen), alphabet) == "" })
	return alphabets[narrowest]
}

func (n notation) value(name string) *big.Int {
	value := new(big.Int)
	for i, position := range n.positions {
		alphabet, digit := n.alphabets[i], 0
		if position < len(name) {
			digit, _ = slices.BinarySearch([]byte(alphabet), name[position])
		}
		value.Mul(value, big.NewInt(int64(len(alphabet))))
		value.Add(value, big.NewInt(int64(min(digit, len(alphabet)-1))))
	}
	return value
}

func (n notation) name(value *big.Int) (name string, fits bool) {
	text, rest, digit := []byte(n.pattern), new(big.Int).Set(value), new(big.Int)
	for i, position := range slices.Backward(n.positions) {
		rest.DivMod(rest, big.NewInt(int64(len(n.alphabets[i]))), digit)
		text[position] = n.alphabets[i][digit.Int64()]
	}
	return string(text), rest.Sign() == 0
}
