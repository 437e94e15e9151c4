// Package pathlist reads a file of paths, one on each line, as people and their tools save it.
package pathlist

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxBytes holds two million paths of a hundred bytes.
const MaxBytes = 256 << 20

// pathOverhead is the memory that a path takes besides its text.
const pathOverhead = 32

// Read returns at least one path. It keeps the spaces that may be part of a name; see Trim.
func Read(name string, file io.Reader) ([]string, error) { return ReadWithin(name, file, 2*MaxBytes) }

// ReadWithin is Read for a caller that can spare only so many bytes of memory.
func ReadWithin(name string, file io.Reader, memory int64) (paths []string, err error) {
	memory = min(memory, 2*MaxBytes)
	lines := bufio.NewScanner(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	lines.Split(scanLines)
	count, total := 0, 0
	for ; lines.Scan(); count++ {
		total += len(lines.Bytes()) + 1
		if total > MaxBytes {
			return nil, fmt.Errorf("the list %s is larger than %d MiB; name directories, or split it", name, MaxBytes>>20)
		}
		if int64(total+len(paths)*pathOverhead) > memory {
			return nil, fmt.Errorf("the list %s needs more than %d MiB of memory; name directories, or split it", name, memory>>20)
		}
		if path := pathIn(lines.Text()); path != "" {
			paths = append(paths, path)
		}
	}
	switch err := lines.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return nil, fmt.Errorf("%s: line %d is longer than any path; put one path on each line", name, count+1)
	case err != nil:
		return nil, fmt.Errorf("cannot read the list of paths: %w", err)
	case len(paths) == 0:
		return nil, fmt.Errorf("the list %s names no path", name)
	}
	return paths, nil
}

// scanLines also ends a line at a CR alone, which no object's name can hold.
func scanLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	cr := bytes.IndexByte(data, '\r')
	if cr >= 0 && cr+1 < len(data) && !bytes.Contains(data[:cr+2], []byte("\n")) {
		return cr + 1, data[:cr], nil
	}
	return bufio.ScanLines(data, atEOF)
}

// pathIn takes off quotes, and the spaces before an absolute path.
func pathIn(line string) string {
	switch bare := strings.TrimSpace(line); {
	case bare == "":
		return ""
	case len(bare) > 2 && (bare[0] == '"' || bare[0] == '\'') && bare[len(bare)-1] == bare[0]:
		return bare[1 : len(bare)-1]
	case bare[0] == '/':
		return line[strings.IndexByte(line, '/'):]
	}
	return line
}

// Trim returns the path to try when there is no such name: the same without spaces around its names.
func Trim(path string) string {
	names := strings.Split(path, "/")
	for i, name := range names {
		names[i] = strings.TrimSpace(name)
	}
	return strings.Join(names, "/")
}
