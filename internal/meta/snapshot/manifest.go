package snapshot

import (
	"context"
	"encoding/json"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// maxManifestBytes holds the names of a hundred thousand shards.
const maxManifestBytes = 16 << 20

// Report is the files of one inventory report.
type Report struct {
	Files    []File
	Manifest Manifest // It is empty for a file that is given by itself.
}

// Manifest is what Cloud Storage writes beside the shards of a report.
type Manifest struct {
	Name       string      `json:"-"`
	Shards     []string    `json:"report_shards_file_names"`
	ShardCount json.Number `json:"shard_count"`
	Records    json.Number `json:"records_processed"`
	Config     struct {
		CSV struct {
			Delimiter string `json:"delimiter"`
		} `json:"csvOptions"`
		Objects struct {
			Columns []string `json:"metadataFields"`
		} `json:"objectMetadataReportOptions"`
	} `json:"report_config"`
}

// ReadManifest parses a manifest, and checks that it names all its shards.
func ReadManifest(ctx context.Context, file File) (Manifest, error) {
	m := Manifest{Name: file.Name}
	err := json.NewDecoder(io.LimitReader(asText(file.Reader(ctx)), maxManifestBytes)).Decode(&m)
	switch {
	case err != nil:
		return m, fmt.Errorf("%s is not the manifest of an inventory report: %w", file.Name, err)
	case len(m.Shards) == 0:
		return m, fmt.Errorf("%s is not the manifest of an inventory report: it lists no report_shards_file_names", file.Name)
	case differs(m.ShardCount, int64(len(m.Shards))):
		return m, fmt.Errorf("the manifest %s has a shard_count of %s, and lists %d shards", file.Name, m.ShardCount, len(m.Shards))
	}
	return m, nil
}

// read passes visit the report's live objects that lie in the tree.
func (r *Report) read(ctx context.Context, tree *Info, visit func(*bucket.Object) error) error {
	var rows int64
	m := &r.Manifest
	for _, file := range r.Files {
		inFile, err := readShard(ctx, file, m, tree, visit)
		if err != nil {
			return err
		}
		rows += inFile
	}
	if differs(m.Records, rows) {
		return fmt.Errorf("the manifest %s has records_processed of %s, and its shards have %d rows; copy them again", m.Name, m.Records, rows)
	}
	return nil
}

// differs reports false for a count that the manifest does not state.
func differs(stated json.Number, found int64) bool {
	n, err := stated.Int64()
	return stated != "" && (err != nil || n != found)
}

func asText(raw io.Reader) io.Reader {
	return transform.NewReader(raw, unicode.BOMOverride(transform.Nop))
}
