package snapshot

import (
	"bufio"
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// headerPeek is more than a row of all the columns that a report can have.
const headerPeek = 1024

// report is one CSV file of an inventory report.
type report struct {
	rows    *csv.Reader
	columns map[string]int // by their names in lower case
	row     []string
}

// readReport passes visit the live objects of a report that lie in the tree.
func readReport(ctx context.Context, file File, tree *Info, visit func(*bucket.Object) error) error {
	r, err := openReport(file.Reader(ctx))
	for err == nil {
		err = r.visitRow(tree, visit)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return fmt.Errorf("the inventory report %s: %w", file.Name, err)
}

func openReport(raw io.Reader) (*report, error) {
	text := bufio.NewReaderSize(transform.NewReader(raw, unicode.BOMOverride(transform.Nop)), 1<<16)
	start, _ := text.Peek(headerPeek)
	if strings.HasPrefix(string(start), "PAR1") {
		return nil, errors.New("it is in Parquet; configure the report as CSV")
	}
	r := &report{rows: csv.NewReader(text), columns: map[string]int{}}
	r.rows.ReuseRecord = true
	// A report's delimiter is its owner's choice, and no column's name holds one.
	if at := strings.IndexAny(string(start), ",;|\t"); at >= 0 {
		r.rows.Comma = rune(start[at])
	}
	header, err := r.rows.Read()
	if bucket.Unless(err, io.EOF) != nil {
		return nil, err
	}
	for i, name := range header {
		r.columns[strings.ToLower(strings.TrimSpace(name))] = i
	}
	for _, needed := range []string{"name", "size", "generation", "crc32c", "updated"} {
		if _, has := r.columns[needed]; !has {
			return nil, fmt.Errorf("its first row does not name the column %s; configure the report with a header row, and with name, size, generation, crc32c and updated", needed)
		}
	}
	return r, nil
}

func (r *report) field(column string) string {
	if i, has := r.columns[column]; has {
		return r.row[i]
	}
	return ""
}

func (r *report) visitRow(tree *Info, visit func(*bucket.Object) error) (err error) {
	r.row, err = r.rows.Read()
	if err != nil {
		return err
	}
	line, _ := r.rows.FieldPos(0)
	if other := r.field("bucket"); other != "" && other != tree.Bucket {
		return fmt.Errorf("line %d is of the bucket %q, and not of %q", line, other, tree.Bucket)
	}
	if r.field("timedeleted") != "" || !strings.HasPrefix(r.field("name"), tree.Prefix) {
		return nil
	}
	o, badColumn := r.object()
	if badColumn != "" {
		return fmt.Errorf("line %d: %s cannot be %.40q", line, badColumn, r.field(badColumn))
	}
	return visit(o)
}

func (r *report) object() (o *bucket.Object, badColumn string) {
	o = &bucket.Object{Name: strings.Clone(r.field("name"))}
	if o.Name == "" || len(o.Name) > bucket.MaxNameBytes {
		return nil, "name"
	}
	var err error
	o.Size, err = strconv.ParseInt(r.field("size"), 10, 64)
	if err != nil || o.Size < 0 || o.Size > bucket.MaxObjectBytes {
		return nil, "size"
	}
	o.Generation, err = strconv.ParseInt(r.field("generation"), 10, 64)
	if err != nil || o.Generation == 0 {
		return nil, "generation"
	}
	o.Updated, err = time.Parse(time.RFC3339Nano, r.field("updated"))
	if err != nil {
		return nil, "updated"
	}
	sum, err := base64.StdEncoding.DecodeString(r.field("crc32c"))
	if err != nil || len(sum) != 0 && len(sum) != 4 {
		return nil, "crc32c"
	}
	if len(sum) > 0 {
		o.CRC32C, o.HasCRC32C = binary.BigEndian.Uint32(sum), true
	}
	return o, ""
}
