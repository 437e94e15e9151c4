package detach

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func TestCopyIsExecutableOnNewAndOldKernels(t *testing.T) {
	for refusal, want := range map[error][]int{
		nil:         {unix.MFD_CLOEXEC | unix.MFD_EXEC},
		unix.EINVAL: {unix.MFD_CLOEXEC | unix.MFD_EXEC, unix.MFD_CLOEXEC},
	} {
		var asked []int
		_, err := executableMemfd(func(_ string, flags int) (int, error) {
			asked = append(asked, flags)
			if flags&unix.MFD_EXEC != 0 {
				return 0, refusal
			}
			return 0, nil
		})
		if err != nil || !slices.Equal(asked, want) {
			t.Errorf("where MFD_EXEC gives %v: asked for %v, and got %v", refusal, asked, err)
		}
	}
}
