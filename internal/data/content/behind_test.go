package content

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestDownloadsPassOnlyADiskThatHardlyMoves(t *testing.T) {
	const queueBlocks = 100
	for perBlock, wantSkips := range map[time.Duration]bool{
		stallLimit / queueBlocks / 2: false,
		stallLimit / queueBlocks * 2: true,
	} {
		synctest.Test(t, func(t *testing.T) {
			w := newWriteBehind(queueBlocks)
			w.start(1)
			defer w.close()
			skipped := 0
			for range 20 * queueBlocks {
				hasRoom := w.enter(t.Context(), 1)
				if !hasRoom {
					skipped++
					continue
				}
				w.jobs <- func() {
					time.Sleep(perBlock)
					w.leave(1)
				}
			}
			if skipped > 0 != wantSkips {
				t.Errorf("%d blocks went past a disk that takes %v for each", skipped, perBlock)
			}
		})
	}
}
