package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

func TestUsageCoversDescendantsUntilTheyAreKilled(t *testing.T) {
	// The inner shell prints its ID, and both shells then wait for their input to close.
	cmd := exec.Command("sh", "-c", `sh -c 'echo $$; read line'; read line`)
	input, _ := cmd.StdinPipe()
	output, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = input.Close()
		_ = cmd.Wait()
	})
	var inner int
	if _, err := fmt.Fscan(output, &inner); err != nil {
		t.Fatal(err)
	}
	if got := descendants(os.Getpid()); !slices.Contains(got, cmd.Process.Pid) || !slices.Contains(got, inner) {
		t.Errorf("the descendants %v lack %d or %d", got, cmd.Process.Pid, inner)
	}
	if tree, outer := usageOfTree(cmd.Process.Pid), mounttest.UsageOf(cmd.Process.Pid); tree.peakMiB <= outer.PeakMiB {
		t.Errorf("both shells take %v MiB, and the outer one alone %v", tree.peakMiB, outer.PeakMiB)
	}
	killAndWait(inner)
	if left := mounttest.UsageOf(inner).MiB; left != 0 {
		t.Errorf("the killed shell still has %v MiB", left)
	}
}

func TestKeepSettingRestoresTheValue(t *testing.T) {
	setting := filepath.Join(t.TempDir(), "setting")
	check(os.WriteFile(setting, []byte("256\n"), 0o644))
	restore := keepSetting(setting)
	check(os.WriteFile(setting, []byte("4096\n"), 0o644))
	restore()
	if got := string(must(os.ReadFile(setting))); got != "256\n" {
		t.Errorf("the setting is %q", got)
	}
}
