package snapshot

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const reportHeader = "bucket,name,size,generation,crc32c,updated,timeDeleted\n"

func gzipped(text string) string {
	var packed strings.Builder
	w := gzip.NewWriter(&packed)
	_, _ = w.Write([]byte(text))
	_ = w.Close()
	return packed.String()
}

func fromReports(t *testing.T, reports ...string) ([]bucket.Object, error) {
	return fromManifest(t, Manifest{}, reports...)
}

func fromManifest(t *testing.T, manifest Manifest, reports ...string) ([]bucket.Object, error) {
	var files []File
	for _, text := range reports {
		files = append(files, inMemory([]byte(text)))
	}
	var file bytes.Buffer
	w := NewWriter(&file, Info{Bucket: "data", Prefix: "set/"})
	err := w.addSorted(t.Context(), []Report{{Files: files, Manifest: manifest}}, &sorter{tempDir: t.TempDir(), runBytes: 40 * objectBytes}, func(Info) {})
	if err != nil {
		return nil, err
	}
	must[Info](t)(w.Finish())
	return objectsOf(t.Context(), open(t, file.Bytes()))
}

func TestInventoryIsSortedInBoundedMemory(t *testing.T) {
	reports := []string{reportHeader, reportHeader + "data,set/0001,1,9,AAAAAQ==,2026-01-02T03:04:05Z,2026-02-02T03:04:05Z\ndata,other,1,9,,2026-01-02T03:04:05Z,\n"}
	for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(300) {
		reports[i%2] += fmt.Sprintf("data,set/%04d,%d,%d,AAAAAQ==,2026-01-02T03:04:05.678Z,\n", i, i, 1000+i)
	}
	all := must[[]bucket.Object](t)(fromReports(t, reports...))
	for i, o := range all {
		if o.Name != fmt.Sprintf("set/%04d", i) || o.Version != (bucket.Version{VersionID: bucket.VersionID(int64(1000 + i)), Size: int64(i), Checksum: 1, ChecksumKind: bucket.CRC32C}) {
			t.Fatalf("object %d is %+v", i, o)
		}
	}
	if len(all) != 300 {
		t.Errorf("%d objects", len(all))
	}
}

func TestInventoryAsPeopleSaveIt(t *testing.T) {
	const row = `data,"set/a, ""b""",1,9,AAAAAQ==,2026-01-02T03:04:05Z,` + "\n"
	for _, text := range []string{
		reportHeader + row, "\ufeff" + reportHeader + "\n" + row + "\n", strings.ReplaceAll(reportHeader+row, "\n", "\r\n"), strings.ToUpper(reportHeader) + row,
		strings.ReplaceAll(strings.ReplaceAll(reportHeader+row, ",", ";"), "; ", ", "),
		gzipped(reportHeader + row), strings.ReplaceAll(reportHeader+row, "\n", "\r"), "\n \t\n" + reportHeader + " \n,,,,,,\n" + row + " ",
		strings.ReplaceAll(strings.ReplaceAll(reportHeader+row, ",", ", "), ",  ", ", "), reportHeader + row + reportHeader,
		strings.Replace(reportHeader, "timeDeleted", "Time Deleted", 1) + row + "data,set/old,1,8,,2026-01-02 03:04:05+00:00,2026-01-03 03:04:05+00:00\n",
		"name,size,generation,crc32c,updated\n" + `"set/a, ""b""",1,9,,2026-01-02T03:04:05Z`,
	} {
		if all, err := fromReports(t, text); err != nil || len(all) != 1 || all[0].Name != `set/a, "b"` {
			t.Errorf("%q gave %+v, %v", text, all, err)
		}
	}
	for text, want := range map[string]string{
		"": "header row", row: "header row", "PAR1": "Parquet", reportHeader + row + row: "twice",
		reportHeader + strings.Replace(row, "data", "other", 1): `line 2 is of the bucket "other"`,
		reportHeader + strings.Replace(row, ",1,", ",big,", 1):  `line 2: size cannot be "big"`,
		reportHeader + strings.Replace(row, "Z,", "Z,NULL", 1):  `timedeleted cannot be "NULL"`,
		reportHeader + row[:30]:                                 "line 2",
	} {
		if _, err := fromReports(t, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", text, err, want)
		}
	}
}

func TestInventoryKeepsSpacesThatArePartOfAName(t *testing.T) {
	all, err := fromReports(t, reportHeader+"data,set/a ,1,9,,2026-01-02T03:04:05Z,\ndata, set/b,1,9,,2026-01-02T03:04:05Z,\n")
	if err != nil || len(all) != 1 || all[0].Name != "set/a " {
		t.Errorf("got %+v, %v", all, err)
	}
}

func TestInventoryThatIsCutWithinARowIsRefused(t *testing.T) {
	columns := strings.Split("name,size,generation,crc32c,updated,timeDeleted,storageClass", ",")
	values := strings.Split("set/name,1234,5678,AAAAAQ==,2026-01-02T03:04:05.678Z,2026-02-02T03:04:05Z,STANDARD", ",")
	for range columns {
		columns, values = append(columns[1:], columns[0]), append(values[1:], values[0])
		header, row := strings.Join(columns, ",")+"\n", strings.Join(values, ",")
		for kept := 1; kept < len(row); kept++ {
			if all, err := fromReports(t, header+row[:kept]); err == nil {
				t.Errorf("%q gave %+v", header+row[:kept], all)
			}
		}
	}
	whole := gzipped(reportHeader + "data,set/a,1,9,,2026-01-02T03:04:05Z,\n")
	for kept := range len(whole) {
		if all, err := fromReports(t, whole[:kept]); err == nil {
			t.Errorf("%d bytes of a gzipped report gave %+v", kept, all)
		}
	}
}

func TestInventoryRowHasALimit(t *testing.T) {
	for _, endless := range []string{strings.Repeat(",", 8<<20), `data,"` + strings.Repeat("x\n", 4<<20)} {
		text := gzipped(reportHeader + endless)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := fromReports(t, text)
		runtime.ReadMemStats(&after)
		if took := after.TotalAlloc - before.TotalAlloc; err == nil || !strings.Contains(err.Error(), "line 2") || took > 4<<20 {
			t.Errorf("got %v after allocating %d bytes", err, took)
		}
	}
}

func TestManifestNamesTheColumnsAndCountsTheRows(t *testing.T) {
	const manifest = "\ufeff" + `{"records_processed": 3, "shard_count": 2, "report_shards_file_names": ["0.csv", "1.csv"], "report_config": {
		"csvOptions": {"delimiter": ";"}, "objectMetadataReportOptions": {"metadataFields": ["name", "size", "generation", "crc32c", "updated", "etag"]}}}`
	row := func(name string) string { return name + ";1;9;;2026-01-02T03:04:05Z;tag\n" }
	read := func(manifest string, shards ...string) ([]bucket.Object, error) {
		m, err := ReadManifest(t.Context(), inMemory([]byte(manifest)))
		if err != nil {
			return nil, err
		}
		return fromManifest(t, m, shards...)
	}
	first := row("set/a,b") + row("elsewhere")
	for _, shards := range [][]string{{first, row("set/c")}, {first + row("set/c"), ""}, {first, strings.TrimSpace(row("set/c"))}} {
		if all, err := read(manifest, shards...); err != nil || len(all) != 2 || all[0].Name != "set/a,b" {
			t.Errorf("%q gave %+v, %v", shards, all, err)
		}
	}
	for want, manifest := range map[string]string{
		"records_processed of 3, and its shards have 2 rows": manifest,
		"records_processed of 1,":                            strings.Replace(manifest, ": 3", `: "1"`, 1),
		"shard_count of 4":                                   strings.Replace(manifest, ": 2", ": 4", 1),
		"the column crc32c":                                  strings.Replace(manifest, "crc32c", "md5Hash", 1),
		"not the manifest":                                   manifest[:50],
	} {
		if _, err := read(manifest, first, ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
