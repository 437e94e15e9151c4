package upload

import (
	"context"
	"time"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/format"
)

const (
	// ParallelIfFree is the value of Options.Parallel that uses defaultStreams where parts cost nothing.
	ParallelIfFree = -1
	defaultStreams = 8
	// termsPatience is how long the first large write waits to hear whether they do.
	termsPatience = 2 * time.Second
)

// streams returns over how many connections a large file is sent.
func (w *Writer) streams() int {
	switch parallel := w.spooler.opts.Parallel; {
	case w.composeRefused:
		return 1
	case parallel != ParallelIfFree:
		return max(parallel, 1)
	case w.attrs.stored.StorageClass != "" && w.attrs.stored.StorageClass != standardClass:
		return 1
	}
	r := w.remote
	r.askTerms.Do(func() { r.freeParts = r.partsAreFree(w.spooler) })
	if r.freeParts {
		return defaultStreams
	}
	return 1
}

// partsAreFree reports whether temporary objects can be made and removed, and then are billed no more.
func (r *Remote) partsAreFree(s *Spooler) bool {
	ctx, cancel := context.WithTimeout(s.ctx, termsPatience)
	defer cancel()
	terms, err := r.Terms(ctx)
	if err != nil || terms != (bucket.Terms{StorageClass: standardClass}) {
		return false
	}
	probe, err := r.PutText(ctx, r.TempDir+format.NewID(), "", nil, s.opts.Now())
	if err == nil {
		err = r.Delete(ctx, bucket.Source{Name: probe.Name, Generation: probe.Generation, Disposable: true})
	}
	return err == nil
}
