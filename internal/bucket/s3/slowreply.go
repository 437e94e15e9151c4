package s3

import (
	"context"
	"io"
	"net/http"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// longestSilence is how long a server that has accepted a request may send nothing.
	longestSilence = time.Minute
	reportEvery    = 100 * time.Millisecond
)

// awaitingResult is an option of the requests that complete or copy an object, which can take minutes.
// The server answers those with a status at once, and then sends a space now and then until it has the result.
func (c *Client) awaitingResult(o *sdk.Options) {
	o.HTTPClient = smithyhttp.ClientDoFunc(func(req *http.Request) (*http.Response, error) {
		res, err := c.send(req)
		if err == nil {
			res.Body = slowReply{res.Body, req.Context()}
		}
		return res, err
	})
}

// slowReply keeps its request from counting as stalled.
type slowReply struct {
	io.ReadCloser
	ctx context.Context
}

func (r slowReply) Read(p []byte) (int, error) {
	waiting, stop := context.WithTimeout(r.ctx, longestSilence)
	defer stop()
	go func() {
		for ticks := time.Tick(reportEvery); waiting.Err() == nil; {
			bucket.ReportProgress(r.ctx)
			select {
			case <-ticks:
			case <-waiting.Done():
			}
		}
	}()
	return r.ReadCloser.Read(p)
}
