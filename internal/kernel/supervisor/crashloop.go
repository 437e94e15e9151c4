package supervisor

import "time"

const (
	maxCrashes = 10
	// A server that fails by itself within steadyLife of its start counts towards a crash loop. SIGKILL more
	// likely comes from a user or from a shortage of memory, so it counts only within killedLife.
	steadyLife = time.Minute
	killedLife = 250 * time.Millisecond

	firstPause = 10 * time.Millisecond
	maxPause   = time.Second
)

// crashLoop counts the servers in a row that have not lasted.
type crashLoop struct{ crashes int }

// died is told how long a server served. It returns the pause before the next one, and whether to give up instead.
func (l *crashLoop) died(served time.Duration, killed bool) (pause time.Duration, giveUp bool) {
	if served >= steadyLife || killed && served >= killedLife {
		l.crashes = 0
		return 0, false
	}
	l.crashes++
	return min(firstPause<<(l.crashes-1), maxPause), l.crashes >= maxCrashes
}
