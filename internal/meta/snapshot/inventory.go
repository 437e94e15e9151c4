package snapshot

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// delimiters are those that are recognised without a manifest. No column's name holds one.
const delimiters = ",;|\t"

var (
	neededColumns  = []string{"name", "size", "generation", "crc32c", "updated"}
	storageClasses = []string{"STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE"}
	wordSeparators = strings.NewReplacer(" ", "", "_", "", "-", "")
)

// shard is one CSV file of an inventory report.
type shard struct {
	*rowReader
	manifest  *Manifest
	delimiter rune
	columns   []string // The names are in lower case.
	row       []string
}

// readShard passes visit the live objects of a file that lie in the tree, and returns how many rows it has.
func readShard(ctx context.Context, file File, manifest *Manifest, tree *Info, visit func(*bucket.Object) error) (rows int64, err error) {
	r := &shard{manifest: manifest}
	r.rowReader, err = newRowReader(file.Reader(ctx))
	if err == nil {
		err = r.findColumns()
	}
	for err == nil {
		err = r.splitRow()
		if err == nil && !r.isHeader() { // Files that were concatenated have several headers.
			rows++
			err = r.visitRow(tree, visit)
		}
		if err == nil {
			err = r.next()
		}
	}
	if errors.Is(err, io.EOF) {
		return rows, nil
	}
	return rows, fmt.Errorf("the inventory report %s: %w", file.Name, err)
}

// findColumns moves to the first row. That names the columns, or else the manifest does.
func (r *shard) findColumns() error {
	err := r.next()
	if bucket.Unless(err, io.EOF) != nil {
		return err
	}
	config := &r.manifest.Config
	if at := bytes.IndexAny(r.lines.Bytes(), delimiters+config.CSV.Delimiter); at >= 0 && err == nil {
		r.delimiter, _ = utf8.DecodeRune(r.lines.Bytes()[at:])
		first, _ := r.split(r.delimiter, true)
		r.columns = columnNames(first)
	}
	hasHeader := slices.Contains(r.columns, "name") && slices.Contains(r.columns, "size")
	if !hasHeader && len(config.Objects.Columns) > 0 {
		r.delimiter, _ = utf8.DecodeRuneInString(cmp.Or(config.CSV.Delimiter, ","))
		r.columns = columnNames(config.Objects.Columns)
	}
	for _, needed := range neededColumns {
		if !slices.Contains(r.columns, needed) {
			return fmt.Errorf("no header row or manifest names the column %s; give the report's manifest, and configure it with name, size, generation, crc32c and updated", needed)
		}
	}
	return err
}

func columnNames(written []string) (names []string) {
	for _, name := range written {
		names = append(names, columnName(name))
	}
	return names
}

// columnName gives the same for timeDeleted, time_deleted and Time Deleted.
func columnName(written string) string {
	return strings.ToLower(wordSeparators.Replace(strings.TrimSpace(written)))
}

// parseTime also takes a space for the T, as RFC 3339 allows.
func parseTime(text string) (time.Time, error) {
	return time.Parse(time.RFC3339Nano, strings.Replace(text, " ", "T", 1))
}

func (r *shard) isHeader() bool { return columnName(r.field("size")) == "size" }

// splitRow treats spaces around an object's name as part of the name, unless the row has them around its numbers too.
func (r *shard) splitRow() (err error) {
	r.row, err = r.split(r.delimiter, false)
	if err != nil || len(r.row) != len(r.columns) || r.numbersHave(strings.HasPrefix) {
		r.row, err = r.split(r.delimiter, true)
	}
	switch {
	case err != nil:
		return err
	case len(r.row) != len(r.columns):
		return fmt.Errorf("line %d has %d fields instead of %d", r.number, len(r.row), len(r.columns))
	case !r.ended && !r.endsWhole():
		return fmt.Errorf("line %d has no line break after it, so the file may have been cut short; copy it again, or add the line break if it is whole", r.number)
	}
	padded := r.numbersHave(strings.HasSuffix)
	for i, column := range r.columns {
		if column != "name" {
			r.row[i] = strings.TrimSpace(r.row[i])
		} else if padded {
			r.row[i] = strings.TrimRight(r.row[i], " ")
		}
	}
	return nil
}

func (r *shard) numbersHave(affix func(field, space string) bool) bool {
	return affix(r.field("size"), " ") || affix(r.field("generation"), " ")
}

// endsWhole reports whether a last line without a line break shows that nothing of use has been cut from it.
func (r *shard) endsWhole() bool {
	column, value := r.columns[len(r.row)-1], strings.TrimSpace(r.row[len(r.row)-1])
	_, notTime := parseTime(value)
	switch {
	case bytes.HasSuffix(r.lines.Bytes(), []byte(`"`)), notTime == nil, column == "storageclass" && slices.Contains(storageClasses, value):
		return true
	case column == "crc32c", column == "md5hash":
		return strings.HasSuffix(value, "==")
	}
	// The manifest's count shows whether any rows are missing.
	return r.manifest.Records != "" && column != "timedeleted" && !slices.Contains(neededColumns, column)
}

func (r *shard) field(column string) string {
	if i := slices.Index(r.columns, column); i >= 0 {
		return r.row[i]
	}
	return ""
}

func (r *shard) visitRow(tree *Info, visit func(*bucket.Object) error) error {
	if other := r.field("bucket"); other != "" && other != tree.Bucket {
		return fmt.Errorf("line %d is of the bucket %q, and not of %q", r.number, other, tree.Bucket)
	}
	if !strings.HasPrefix(r.field("name"), tree.Prefix) {
		return nil
	}
	o, badColumn := r.object()
	if badColumn != "" {
		return fmt.Errorf("line %d: %s cannot be %.40q", r.number, badColumn, r.field(badColumn))
	}
	if r.field("timedeleted") != "" {
		return nil
	}
	return visit(o)
}

func (r *shard) object() (o *bucket.Object, badColumn string) {
	o = &bucket.Object{Name: strings.Clone(r.field("name"))}
	if o.Name == "" || len(o.Name) > bucket.MaxNameBytes || !utf8.ValidString(o.Name) {
		return nil, "name"
	}
	var err error
	o.Size, err = strconv.ParseInt(r.field("size"), 10, 64)
	if err != nil || o.Size < 0 || o.Size > bucket.MaxObjectBytes {
		return nil, "size"
	}
	id, err := strconv.ParseInt(r.field("generation"), 10, 64)
	o.VersionID = bucket.VersionID(id)
	if err != nil || o.VersionID == 0 {
		return nil, "generation"
	}
	o.Updated, err = parseTime(r.field("updated"))
	if err != nil {
		return nil, "updated"
	}
	if deleted := r.field("timedeleted"); deleted != "" { // A word such as NULL would otherwise hide a live object.
		_, err = parseTime(deleted)
	}
	if err != nil {
		return nil, "timedeleted"
	}
	sum, err := base64.StdEncoding.DecodeString(r.field("crc32c"))
	if err != nil || len(sum) != 0 && len(sum) != 4 {
		return nil, "crc32c"
	}
	if len(sum) > 0 {
		o.Checksum, o.ChecksumKind = binary.BigEndian.Uint32(sum), bucket.CRC32C
	}
	return o, ""
}
