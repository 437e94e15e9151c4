package notify

import (
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

var everyName = Notice{Kind: FileName, Node: 99, Name: "every name"}

// kernel holds up the notices of names until gate is closed, as a directory's lock does.
type kernel struct {
	*Queue
	gate chan struct{}

	mu      sync.Mutex
	arrived []Notice
}

func newKernel() *kernel {
	k := &kernel{gate: make(chan struct{})}
	k.Queue = New(k.receive, func() []Notice { return []Notice{everyName} })
	return k
}

func (k *kernel) receive(n Notice) {
	k.mu.Lock()
	k.arrived = append(k.arrived, n)
	k.mu.Unlock()
	if n.isName() {
		<-k.gate
	}
}

func (k *kernel) received() []Notice {
	synctest.Wait()
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.arrived)
}

func isDone(t *Ticket) bool {
	synctest.Wait()
	select {
	case <-t.Done():
		return true
	default:
		return false
	}
}

func TestNoticeThatWaitsHoldsUpNoOtherLane(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := newKernel()
		name := k.Post(Notice{Kind: FileName, Node: 1, Name: "f"})
		others := k.Post(Notice{Kind: Attributes, Node: 1}, Notice{Kind: Content, Node: 2})
		if isDone(name) || !isDone(others) || !isDone(k.Post()) {
			t.Errorf("done are the name: %v, the others: %v", isDone(name), isDone(others))
		}
		close(k.gate)
		if !isDone(name) {
			t.Error("the name's ticket is never done")
		}
	})
}

func TestRepeatsAreMergedButNotWithOneUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k, n := newKernel(), Notice{Kind: FileName, Node: 1, Name: "f"}
		k.Post(n)
		synctest.Wait()
		second, third := k.Post(n), k.Post(n)
		close(k.gate)
		if len(k.received()) != 2 || !isDone(second) || !isDone(third) {
			t.Errorf("received %v, want it twice", k.received())
		}
	})
}

func TestTooManyNamesGiveWayToAllThatTheKernelHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k, notices := newKernel(), make([]Notice, maxNames+100)
		for i := range notices {
			notices[i] = Notice{Kind: FileName, Node: 1, Name: strconv.Itoa(i)}
		}
		ticket := k.Post(notices...)
		close(k.gate)
		got := k.received()
		if len(got) != maxNames+1 || !slices.Contains(got, everyName) || !isDone(ticket) {
			t.Errorf("received %d notices, want %d and the one for every name", len(got), maxNames)
		}
	})
}

func TestWorkersAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := newKernel()
		for node := range uint64(3 * maxWorkers) {
			k.Post(Notice{Kind: DirName, Node: node, Name: "d"})
		}
		atOnce := len(k.received())
		close(k.gate)
		if atOnce != maxWorkers || len(k.received()) != 3*maxWorkers {
			t.Errorf("%d were under way at once, and %d arrived", atOnce, len(k.received()))
		}
	})
}

func TestUrgentNoticeNeedsNoFreeWorker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := newKernel()
		defer close(k.gate)
		for node := range uint64(maxWorkers) {
			k.Post(Notice{Kind: DirName, Node: node, Name: "d"})
		}
		synctest.Wait()
		ordinary, urgent := k.Post(Notice{Kind: Content, Node: 1}), k.Post(Notice{Kind: Content, Node: 1, Urgent: true})
		if isDone(ordinary) || !isDone(urgent) {
			t.Errorf("done are the ordinary notice: %v, the urgent one: %v", isDone(ordinary), isDone(urgent))
		}
	})
}

func TestWaitsForAKernelThatIsStuckEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k, start := newKernel(), time.Now()
		k.Post(Notice{Kind: FileName, Node: 1, Name: "f"}).Await(time.Minute)
		k.Drain()
		close(k.gate)
		k.Drain()
		if waited := time.Since(start); waited != time.Minute+drainTimeout {
			t.Errorf("waited for %v", waited)
		}
	})
}
