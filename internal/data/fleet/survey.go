package fleet

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// Report is what `cistern fleet status --json` prints of a node. Its counts are of all machines' requests.
type Report struct {
	URL            string  `json:"url"`
	Up             bool    `json:"up"`
	Error          string  `json:"error,omitempty"`
	LatencySeconds float64 `json:"latency_seconds"`
	AccessChecks   bool    `json:"access_checks"`
	Connections    int64   `json:"connections"`
	Hits           int64   `json:"hits"`
	Misses         int64   `json:"misses"`
}

// Survey asks every node how it is. A name that could not be looked up gets a report too.
func (f *Fleet) Survey(ctx context.Context) []Report {
	nodes := f.nodes()
	reports := make([]Report, len(nodes))
	var asking sync.WaitGroup
	for i, n := range nodes {
		asking.Go(func() {
			report, err := n.survey(ctx)
			report.URL, report.Up = n.url, err == nil
			if err != nil {
				report.Error = err.Error()
			}
			reports[i] = report
		})
	}
	asking.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, s := range f.hosts {
		if s.failure != nil {
			reports = append(reports, Report{URL: s.url.String(), Error: s.failure.Error()})
		}
	}
	return reports
}

func (n *node) survey(ctx context.Context) (r Report, err error) {
	start := time.Now()
	status, err := n.get(ctx, http.MethodGet, statusPath)
	if err != nil {
		return r, err
	}
	r.LatencySeconds, r.AccessChecks = time.Since(start).Seconds(), status.header.Get(checksHeader) == "on"
	_, err = fmt.Sscanf(status.body, "Active connections: %d", &r.Connections)
	if err != nil {
		return r, errors.New("it does not run the output of cistern fleet config")
	}
	r.Hits, err = n.counter(ctx, hitsPath)
	if err != nil {
		return r, err
	}
	r.Misses, err = n.counter(ctx, missesPath)
	return r, err
}

// counter reads the size of a log that has one byte for each request, since nginx counts no hits itself.
func (n *node) counter(ctx context.Context, path string) (int64, error) {
	log, err := n.get(ctx, http.MethodHead, path)
	if err != nil {
		return 0, err
	}
	if log.status != http.StatusOK {
		return 0, statusError(log.status)
	}
	return strconv.ParseInt(log.header.Get("Content-Length"), 10, 64)
}
