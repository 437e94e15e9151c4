package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/data/rescue"
	"github.com/cistern-fs/cistern/internal/data/upload"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

func rescueCommand() *cobra.Command {
	c := &cobra.Command{
		Use:   "rescue list|upload|drop",
		Short: "List, upload or drop the files that mounts could not store",
		Long:  "Act on the files that this user's mounts kept under --temp-dir because they could not store them.",
		RunE:  func(c *cobra.Command, _ []string) error { return usageError(c) },

		DisableFlagsInUseLine: true,
	}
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
		kept, err := rescueDir(c, cfg).List()
		switch {
		case err != nil:
			return err
		case *asJSON:
			return logging.NewJSONEncoder(c.OutOrStdout()).Encode(kept)
		case len(kept) == 0:
			return say(c, "no rescued files in "+cfg.Write.TempDir)
		}
		return printRescued(c.OutOrStdout(), kept)
	}
	return c
}

func printRescued(to io.Writer, kept []rescue.File) error {
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NAME\tSIZE\tKEPT AT\tOBJECT\tNOTES")
	for _, f := range kept {
		object := "unknown"
		if f.Object != "" {
			object = objectURL(f.Bucket, f.Object)
		}
		cells := []string{f.Name, size(f.Size), f.Time.Local().Format(time.DateTime), object, rescueNotes(f)}
		for i, cell := range cells {
			cells[i] = logging.Printable(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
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
	to := c.Flags().String("to", "", "store one file as `gs://BUCKET/NAME` instead")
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
		storage, cfg, done, err := connect()
		if err != nil {
			return err
		}
		defer done()
		dir := rescueDir(c, cfg)
		if *all {
			return uploadAllRescued(c, storage, dir, request)
		}
		return uploadRescued(c, storage, names, request)
	}
	return c
}

// uploadAllRescued publishes nothing that may be half written.
func uploadAllRescued(c *cobra.Command, storage *mount.Storage, dir rescue.Dir, request upload.Resend) error {
	kept, err := dir.List()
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
		} else {
			names = append(names, f.Name)
		}
	}
	return cmp.Or(uploadRescued(c, storage, names, request), status)
}

func uploadRescued(c *cobra.Command, storage *mount.Storage, names []string, request upload.Resend) error {
	return forEachRescued(c, names, func(name string) (string, error) {
		request.Name = name
		sent, err := storage.Resend(c.Context(), request)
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
		return forEachRescued(c, names, func(name string) (string, error) { return "dropped", dir.Drop(name) })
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

func say(c *cobra.Command, text string) error {
	_, err := fmt.Fprintln(c.OutOrStdout(), logging.Printable(text))
	return err
}

func objectURL(bucket, object string) string { return "gs://" + bucket + "/" + object }
