package supervisor

import (
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

func TestLastServerThatIsSlowToExitHasNotFailed(t *testing.T) {
	for takes, fails := range map[time.Duration]bool{exitTimeout / 2: false, exitTimeout * 2: true} {
		synctest.Test(t, func(t *testing.T) {
			late := make(chan syscall.WaitStatus, 1)
			exit := time.AfterFunc(takes, func() { late <- 0 })
			defer exit.Stop()
			r := &run{phase: ending, server: &process{status: syscall.WaitStatus(syscall.SIGKILL), lateStatus: late}}
			r.noteDeath()
			if (r.err != nil) != fails {
				t.Errorf("an exit that takes %v gave %v", takes, r.err)
			}
		})
	}
}
