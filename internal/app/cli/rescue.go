package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/fs/writeback"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

func rescueCommand() *cobra.Command {
	c := parentCommand("rescue list|upload|drop", "List, upload or drop the files that mounts could not store",
		"Act on the files that this user's mounts kept under --temp-dir because they could not store them.")
	c.AddCommand(rescueListCommand(), rescueUploadCommand(), rescueDropCommand())
	return c
}

// rescueDir first rescues what a crash has left there, since no mount may have started since.
func rescueDir(c *cobra.Command, cfg *config.Config) rescue.Dir {
	dir := rescue.Dir(cfg.Write.TempDir)
	_, err := dir.Recover(rescue.OrphanAge)
	if err != nil {
		warn(c, "some files that a crash left cannot be rescued: "+err.Error())
	}
	return dir
}

func rescueListCommand() *cobra.Command {
	c := &cobra.Command{Use: "list [flags]", Short: "Show the rescued files, and where each belongs", Args: operands(0, 0)}
	asJSON := c.Flags().Bool("json", false, "print JSON")
	load := takeMountFlags(c, "temp-dir", "config-file")
	c.RunE = func(c *cobra.Command, _ []string) error {
		cfg, err := load()
		if err != nil {
			return err
		}
		kept, err := writeback.ListRescued(rescueDir(c, cfg))
		switch {
		case err != nil:
			return err
		case *asJSON:
			return printJSON(c, kept)
		case len(kept) == 0:
			return say(c, "no rescued files in "+cfg.Write.TempDir)
		}
		return printRescued(c, kept)
	}
	return c
}

func printRescued(c *cobra.Command, kept []rescue.File) error {
	rows := [][]string{{"NAME", "SIZE", "KEPT AT", "OBJECT", "NOTES"}}
	for _, f := range kept {
		object := "unknown"
		if f.Bucket != "" {
			object = objectURL(f.Bucket, f.Object)
		}
		rows = append(rows, []string{f.Name, size(f.Size), f.Time.Local().Format(time.DateTime), object, rescueNotes(f)})
	}
	return printTable(c, rows)
}

func rescueNotes(f rescue.File) string {
	var notes []string
	if f.InUse {
		notes = append(notes, "in use")
	}
	if f.Incomplete {
		notes = append(notes, "may be incomplete")
	}
	switch {
	case f.Changes > 0:
		notes = append(notes, "a write-back queue of "+changes(f.Changes))
	case f.Object == "":
		return strings.Join(append(notes, "no record, so it needs --to"), "; ")
	case f.StartLost:
		notes = append(notes, "the start is lost, up to byte "+number(f.Offset))
	case f.Offset > 0:
		notes = append(notes, "adds to the object from byte "+number(f.Offset))
	}
	return strings.Join(append(notes, f.Reason), "; ")
}

func rescueUploadCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "upload [flags] NAME...|--all",
		Short: "Store rescued files, and then remove them from the disk",
		Long: "Store rescued files, and remove each from the disk once the bucket has it. An object that has changed since\n" +
			"the file was opened is left alone. Give the mount's config file or flags, so as to connect as it did.",
		DisableFlagsInUseLine: true,
	}
	all := c.Flags().Bool("all", false, "upload every rescued file, oldest first, except those that a crash left")
	overwrite := c.Flags().Bool("overwrite", false, "replace the object even if it has changed")
	to := c.Flags().String("to", "", "store one file at this `URL` instead, which starts with gs:// or s3://")
	held := takeHeldFlag(c)
	connect := takeConnectionFlags(c, "temp-dir")
	c.RunE = func(c *cobra.Command, names []string) (err error) {
		request := upload.Resend{Overwrite: *overwrite}
		switch {
		case *all == (len(names) > 0):
			return usageError(c)
		case c.Flags().Changed("to") && len(names) != 1:
			return errors.New("--to takes exactly one NAME")
		case c.Flags().Changed("to"):
			url, err := config.ParseObjectURL(*to)
			if err != nil {
				return fmt.Errorf("--to %w", err)
			}
			request.Bucket, request.Object = url.Bucket, url.Name
		}
		choice, err := held()
		if err != nil {
			return err
		}
		storage, err := connect()
		if err != nil {
			return err
		}
		defer storage.Close()
		dir := rescueDir(c, storage.cfg)
		if *all {
			return uploadAllRescued(c, storage, dir, request, choice)
		}
		return uploadRescued(c, storage, names, request, choice)
	}
	return c
}

// uploadAllRescued publishes nothing that may be half written.
func uploadAllRescued(c *cobra.Command, storage *connection, dir rescue.Dir, request upload.Resend, held writeback.Held) error {
	kept, err := writeback.ListRescued(dir)
	if err != nil {
		return err
	}
	if len(kept) == 0 {
		return say(c, "no rescued files in "+string(dir))
	}
	var names []string
	var status error
	for _, f := range kept {
		if f.Incomplete {
			c.PrintErrln("cistern:", logging.Printable(f.Name+": a crash left it, so it may be incomplete; check it, and upload it by its name"))
			status = exitStatus(1)
			continue
		}
		if f.Bucket != "" {
			err = storage.Expect(f.Bucket)
		}
		if err != nil {
			return err
		}
		names = append(names, f.Name)
	}
	return cmp.Or(uploadRescued(c, storage, names, request, held), status)
}

func uploadRescued(c *cobra.Command, storage *connection, names []string, request upload.Resend, held writeback.Held) error {
	write := &storage.cfg.Write
	spooler := upload.New(upload.Options{TempDir: write.TempDir, MaxBytes: write.SpoolSize, Streams: write.ParallelUploads, TakeOver: write.RapidAppends, Log: storage.log, Now: time.Now})
	defer spooler.Close()
	// Failures are kept too, so that a wrong endpoint is waited for once and not for each file.
	buckets, failures := map[string]bucket.Bucket{}, map[string]error{}
	request.Attach = func(ctx context.Context, name string) (bucket.Bucket, error) {
		if _, tried := buckets[name]; !tried {
			buckets[name], failures[name] = storage.Bucket(ctx, name, storage.cfg.FileSystem.OnlyDir)
		}
		if failures[name] != nil {
			return nil, fmt.Errorf("bucket %s: %w", name, failures[name])
		}
		return buckets[name], nil
	}
	request.CheckEndpoint = storage.CheckEndpoint
	return forEachRescued(c, names, func(name string) (string, error) {
		outcome, err := sendQueue(c, storage, name, held)
		if !errors.Is(err, writeback.ErrUnknown) {
			return outcome, err
		}
		request.Name = name
		sent, err := spooler.Resend(c.Context(), request)
		if sent.AlreadyThere {
			return objectURL(sent.Bucket, sent.Object) + " has this content already", err
		}
		return "stored as " + objectURL(sent.Bucket, sent.Object), err
	})
}

func rescueDropCommand() *cobra.Command {
	c := &cobra.Command{Use: "drop [flags] NAME...", Short: "Delete rescued files for good", Args: operands(1, math.MaxInt)}
	load := takeMountFlags(c, "temp-dir", "config-file")
	c.RunE = func(c *cobra.Command, names []string) error {
		cfg, err := load()
		if err != nil {
			return err
		}
		dir := rescueDir(c, cfg)
		return forEachRescued(c, names, func(name string) (string, error) { return "dropped", dropRescued(dir, name) })
	}
	return c
}

// forEachRescued reports what became of each file, and goes on after one has failed.
func forEachRescued(c *cobra.Command, names []string, act func(name string) (outcome string, err error)) (status error) {
	for _, name := range names {
		outcome, err := act(name)
		if err == nil {
			err = say(c, name+": "+outcome)
		}
		if c.Context().Err() != nil {
			return c.Context().Err()
		}
		if err != nil {
			c.PrintErrln("cistern:", logging.Printable(name+": "+err.Error()))
			status = exitStatus(1)
		}
	}
	return status
}
