package snapshot

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
)

// maxRowBytes is many times a row with every column and the longest name.
const maxRowBytes = 64 << 10

// rowReader reads a CSV file a line at a time. No field of a report holds a line break, so a stray quote affects only its line.
type rowReader struct {
	lines  *bufio.Scanner
	number int  // This is the number of the current line.
	ended  bool // The current line has a line break after it.
	line   bytes.Reader
	fields *csv.Reader // It reads from line.
}

func newRowReader(file io.Reader) (_ *rowReader, err error) {
	raw := bufio.NewReaderSize(file, maxRowBytes)
	content := io.Reader(raw)
	switch start, _ := raw.Peek(4); {
	case string(start) == "PAR1":
		return nil, errors.New("it is in Parquet; configure the report as CSV")
	case bytes.HasPrefix(start, []byte("\x1f\x8b")):
		content, err = gzip.NewReader(raw)
	}
	if err != nil {
		return nil, err
	}
	r := &rowReader{lines: bufio.NewScanner(asText(content))}
	r.lines.Buffer(make([]byte, maxRowBytes), maxRowBytes)
	r.lines.Split(r.scanLine)
	r.fields = csv.NewReader(&r.line)
	r.fields.ReuseRecord, r.fields.FieldsPerRecord = true, -1
	return r, nil
}

// scanLine ends a line at LF, CR or both.
func (r *rowReader) scanLine(data []byte, atEOF bool) (advance int, line []byte, err error) {
	end := bytes.IndexAny(data, "\r\n")
	r.ended = end >= 0
	switch {
	case bytes.HasPrefix(data[max(end, 0):], []byte("\r\n")):
		return end + 2, data[:end], nil
	case r.ended && (atEOF || end+1 < len(data)):
		return end + 1, data[:end], nil
	case atEOF && len(data) > 0:
		return len(data), data, nil
	}
	return 0, nil, nil
}

// next moves to the next line that is not blank, or gives io.EOF. A spreadsheet saves a blank row as its delimiters.
func (r *rowReader) next() error {
	for r.lines.Scan() && r.lines.Err() == nil {
		r.number++
		if len(bytes.Trim(r.lines.Bytes(), ` "`+delimiters)) > 0 {
			return nil
		}
	}
	switch err := r.lines.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return fmt.Errorf("line %d is longer than any row of a report", r.number+1)
	case errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("it has been cut short; copy it again")
	case err != nil:
		return err
	}
	return io.EOF
}

// split returns the fields of the current line, which last until its next call.
func (r *rowReader) split(delimiter rune, spaced bool) ([]string, error) {
	r.line.Reset(r.lines.Bytes())
	r.fields.Comma, r.fields.TrimLeadingSpace = delimiter, spaced && delimiter != '\t' // Trimming would remove tabs too.
	fields, err := r.fields.Read()
	if bad, ok := errors.AsType[*csv.ParseError](err); ok {
		return nil, fmt.Errorf("line %d: %w", r.number, bad.Err)
	}
	return fields, err
}
