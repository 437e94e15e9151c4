package cli

import (
	"bufio"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
	"github.com/cistern-fs/cistern/internal/meta/snapshot"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

func snapshotCommand() *cobra.Command {
	c := parentCommand("snapshot create|info|ls|diff", "Save the listing of a tree, to mount exactly that version",
		"Make and read the files that --snapshot mounts. Each FILE is a local path, gs://BUCKET/NAME or s3://BUCKET/NAME.")
	c.AddCommand(
		snapshotCreateCommand(),
		snapshotReader("info [flags] FILE", "Check a snapshot, and describe it", 1, 0, showInfo),
		snapshotReader("ls [flags] FILE [PATH]", "List the objects of a snapshot, or those under PATH in it", 1, 1, showObjects),
		snapshotReader("diff [flags] OLD NEW", "List what was added (+), removed (-), changed (M), or stored again with the same content (=)", 2, 0, showDifferences),
	)
	return c
}

// reading is one run of a command that reads snapshots.
type reading struct {
	*cobra.Command
	snapshots []*snapshot.Snapshot
	rest      []string // of the operands
	out       io.Writer
	json      *json.Encoder // nil for text
}

func snapshotReader(use, short string, files, optional int, show func(reading) error) *cobra.Command {
	c := &cobra.Command{Use: use, Short: short, Args: operands(files, files+optional)}
	asJSON := c.Flags().Bool("json", false, "print JSON, one line for each item")
	connect := takeConnectionFlags(c)
	c.RunE = func(c *cobra.Command, args []string) error {
		storage, err := connect()
		if err != nil {
			return err
		}
		defer storage.Close()
		out := bufio.NewWriter(c.OutOrStdout())
		defer out.Flush()
		r := reading{Command: c, rest: args[files:], out: out}
		if *asJSON {
			r.json = logging.NewJSONEncoder(out)
		}
		for _, name := range args[:files] {
			file, err := storage.OpenFile(c.Context(), name)
			if err != nil {
				return err
			}
			s, err := snapshot.Open(c.Context(), file)
			if err != nil {
				return err
			}
			r.snapshots = append(r.snapshots, s)
		}
		err = show(r)
		if err != nil {
			return err
		}
		return out.Flush()
	}
	return c
}

func showInfo(r reading) error {
	s := r.snapshots[0]
	err := s.Verify(r.Context())
	if err != nil {
		return err
	}
	if r.json != nil {
		return r.json.Encode(s.Info)
	}
	_, err = fmt.Fprintf(r.out, "ID       %s\nTree     %s\nCreated  %s\nHolds    %s, %s\n", logging.Printable(s.ID),
		logging.Printable(objectURL(s.Bucket, s.Prefix)), s.Created.Format(time.RFC3339), counted(s.Objects, "object", "objects"), size(s.Bytes))
	return err
}

// ListedObject is an object in the JSON of snapshot ls and snapshot diff.
type ListedObject struct {
	Name     string            `json:"name"`
	Size     int64             `json:"size"`
	Version  int64             `json:"generation"`
	CRC32C   string            `json:"crc32c,omitempty"` // as the service writes it
	Mtime    string            `json:"mtime"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func listed(o *bucket.Object) *ListedObject {
	if o == nil {
		return nil
	}
	l := &ListedObject{Name: o.Name, Size: o.Size, Version: int64(o.VersionID), Mtime: format.MtimeText(format.Mtime(o)), Metadata: o.Metadata}
	if o.HasCRC32C() {
		l.CRC32C = base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, o.Checksum))
	}
	return l
}

func showObjects(r reading) error {
	s, path, found := r.snapshots[0], strings.Trim(strings.Join(r.rest, ""), "/"), false
	err := s.Each(r.Context(), s.Prefix+path, func(o *bucket.Object) (err error) {
		inside := strings.TrimPrefix(o.Name, s.Prefix)
		if path != "" && inside != path && !strings.HasPrefix(inside, path+"/") {
			return nil
		}
		found = true
		if r.json != nil {
			return r.json.Encode(listed(o))
		}
		_, err = fmt.Fprintf(r.out, "%13d  %s  %s\n", o.Size, time.Unix(0, format.Mtime(o)).UTC().Format(time.RFC3339), logging.Printable(inside))
		return err
	})
	if err == nil && path != "" && !found {
		return fmt.Errorf("the snapshot has no %q; write the path from %s", path, objectURL(s.Bucket, s.Prefix))
	}
	return err
}

// ListedDifference is a line of snapshot diff --json.
type ListedDifference struct {
	Change string        `json:"change"`
	Path   string        `json:"path"`
	Old    *ListedObject `json:"old,omitempty"`
	New    *ListedObject `json:"new,omitempty"`
}

func showDifferences(r reading) error {
	return snapshot.Diff(r.Context(), r.snapshots[0], r.snapshots[1], func(d snapshot.Difference) (err error) {
		mark, change := "M", "changed"
		switch {
		case d.Old == nil:
			mark, change = "+", "added"
		case d.New == nil:
			mark, change = "-", "removed"
		case d.SameContent():
			mark, change = "=", "same-content"
		}
		if r.json != nil {
			return r.json.Encode(ListedDifference{Change: change, Path: d.Path, Old: listed(d.Old), New: listed(d.New)})
		}
		_, err = fmt.Fprintln(r.out, mark, logging.Printable(d.Path))
		return err
	})
}
