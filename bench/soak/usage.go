package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/cistern-fs/cistern/internal/testing/mounttest"
)

// growthAllowed is how much a figure's median may rise from the middle third of a run to the last.
const growthAllowed = 1.25

var figures = [...]string{"MiB", "goroutines", "descriptors"}

// usage holds the figures of all mounts together.
type usage [len(figures)]float64

func (u usage) String() (text string) {
	for i, name := range figures {
		text += fmt.Sprintf("%6.0f %s", u[i], name)
	}
	return text
}

func (w *world) usage() usage {
	var memory, goroutines, descriptors float64
	for _, m := range w.mounts {
		supervisor, server := m.Usage(), mounttest.UsageOf(m.Server())
		memory += supervisor.MiB + supervisor.FileMiB + server.MiB
		descriptors += float64(supervisor.Descriptors + server.Descriptors)
		goroutines += countGoroutines(m)
	}
	return usage{memory, goroutines, descriptors}
}

func countGoroutines(m *mounttest.Process) (count float64) {
	if profile, err := m.Control().Profile(context.Background(), "goroutine?debug=1"); err == nil {
		_, _ = fmt.Fscanf(profile, "goroutine profile: total %f", &count)
		_ = profile.Close()
	}
	return count
}

func flat(history []usage) error {
	third := len(history) / 3
	for i, name := range figures {
		figure := func(u usage) float64 { return u[i] }
		middle, last := median(history[third:2*third], figure), median(history[2*third:], figure)
		fmt.Printf("%s: %.0f in the middle third, %.0f in the last\n", name, middle, last)
		if last > middle*growthAllowed {
			return fmt.Errorf("%s grew from %.0f to %.0f", name, middle, last)
		}
	}
	return nil
}

func median[T any](samples []T, figure func(T) float64) float64 {
	var values []float64
	for _, sample := range samples {
		values = append(values, figure(sample))
	}
	slices.Sort(values)
	return values[len(values)/2]
}
