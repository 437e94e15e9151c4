package cli

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

	"github.com/cistern-fs/cistern/internal/app/control"
)

const lineInterval = 2 * time.Second

// progressDisplay shows a listing and a load. After clear, other output is safe until the next show.
type progressDisplay interface {
	show(control.Progress)
	clear()
}

func newProgressDisplay(out *os.File) progressDisplay {
	if term.IsTerminal(int(out.Fd())) {
		return &progressBar{out: out}
	}
	return &progressLines{out: out, shown: time.Now()}
}

// progressLines suits a log.
type progressLines struct {
	out   io.Writer
	shown time.Time
}

func (l *progressLines) show(p control.Progress) {
	if time.Since(l.shown) < lineInterval {
		return
	}
	l.shown = time.Now()
	if p.Listed {
		fmt.Fprintf(l.out, "loaded %s of %s, %s of %s\n", number(p.LoadedFiles), files(p.Files), size(p.LoadedBytes), size(p.Bytes))
	} else {
		fmt.Fprintf(l.out, "found %s (%s)\n", files(p.Files), size(p.Bytes))
	}
}

func (*progressLines) clear() {}

// progressBar has one bar while files are listed, and another while they are loaded.
type progressBar struct {
	out    io.Writer
	screen *mpb.Progress
	bar    *mpb.Bar
	listed bool
}

func (b *progressBar) show(p control.Progress) {
	if p.Listed != b.listed {
		b.clear()
	}
	b.listed = p.Listed
	if b.bar == nil {
		b.screen = mpb.New(mpb.WithOutput(b.out))
		b.bar = b.newBar(p)
	}
	if p.Listed {
		b.bar.SetCurrent(p.LoadedBytes)
	} else {
		b.bar.SetCurrent(p.Files)
	}
}

func (b *progressBar) newBar(p control.Progress) *mpb.Bar {
	if !p.Listed {
		return b.screen.AddSpinner(0, mpb.BarWidth(1), mpb.AppendDecorators(decor.CurrentNoUnit("listing: %d files")))
	}
	return b.screen.AddBar(p.Bytes, mpb.BarRemoveOnComplete(),
		mpb.PrependDecorators(decor.CountersKibiByte("% .1f of % .1f")),
		mpb.AppendDecorators(decor.AverageSpeed(decor.SizeB1024(0), "% .0f, "), decor.AverageETA(decor.ET_STYLE_GO), decor.Name(" left")))
}

func (b *progressBar) clear() {
	if b.bar != nil {
		b.bar.Abort(true)
		b.screen.Wait()
		b.bar = nil
	}
}
