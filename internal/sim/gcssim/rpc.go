package gcssim

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

// Each gRPC request is turned into the like call of the JSON API, so that both share their rules and faults.

const (
	maxStreams   = 100 // on one connection, as in the service
	socketBuffer = 256 << 10
)

// outcome is what a call has replied, for gRPC to put in its own words.
type outcome struct {
	folders   listing[folderResource] // those that were listed, or the one that was asked for
	status    int                     // 0 for a success
	message   string
	object    *Object
	page      listing[*Object]
	operation string
}

var codesByStatus = map[int]codes.Code{
	http.StatusBadRequest: codes.InvalidArgument, http.StatusUnauthorized: codes.Unauthenticated, http.StatusForbidden: codes.PermissionDenied,
	http.StatusNotFound: codes.NotFound, http.StatusConflict: codes.AlreadyExists, http.StatusPreconditionFailed: codes.FailedPrecondition,
	http.StatusRequestedRangeNotSatisfiable: codes.OutOfRange, http.StatusTooManyRequests: codes.ResourceExhausted,
	http.StatusServiceUnavailable: codes.Unavailable,
}

// rpc is one gRPC call.
type rpc struct {
	server *Server
	stream grpc.ServerStream
}

var rpcMethods = map[string]func(rpc) error{
	"GetObject": rpc.getObject, "ListObjects": rpc.listObjects, "UpdateObject": rpc.updateObject, "MoveObject": rpc.moveObject,
	"ComposeObject": rpc.composeObject, "DeleteObject": rpc.deleteObject,
	"ReadObject": rpc.readObject, "BidiReadObject": rpc.bidiReadObject,
	"WriteObject": rpc.writeObject, "BidiWriteObject": rpc.bidiWriteObject,
	"StartResumableWrite": rpc.startResumableWrite, "QueryWriteStatus": rpc.queryWriteStatus, "CancelResumableWrite": rpc.cancelResumableWrite,
	"GetBucket": rpc.getBucket, "TestIamPermissions": rpc.testIamPermissions, "GetStorageLayout": rpc.getStorageLayout,
	"GetFolder": rpc.getFolder, "CreateFolder": rpc.createFolder, "DeleteFolder": rpc.deleteFolder, "RenameFolder": rpc.renameFolder,
	"ListFolders": rpc.listFolders, "GetOperation": rpc.getOperation,
}

func (s *Server) newRPCServer() *grpc.Server {
	return grpc.NewServer(
		grpc.MaxConcurrentStreams(maxStreams), grpc.ReadBufferSize(socketBuffer), grpc.WriteBufferSize(socketBuffer),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 10 * time.Second}),
		grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
			name, _ := grpc.MethodFromServerStream(stream)
			method := rpcMethods[path.Base(name)]
			if method == nil {
				return status.Error(codes.Unimplemented, "This server does not serve "+name)
			}
			return method(rpc{s, stream})
		}))
}

func (r rpc) receive(kind string) (pb.Message, error) {
	m := pb.New(kind)
	return m, r.stream.RecvMsg(m.Proto())
}

// bucketIn splits a resource name into the bucket and what follows it.
func bucketIn(resource string) (bucket, rest string) {
	bucket, rest, _ = strings.Cut(strings.TrimPrefix(resource, pb.Buckets), "/")
	return bucket, rest
}

// apiPath is the path in the JSON API of something in a bucket.
func apiPath(resource string, parts ...string) string {
	bucket, _ := bucketIn(resource)
	escaped := "/storage/v1/b/" + url.PathEscape(bucket)
	for _, part := range parts {
		escaped += "/" + url.PathEscape(part)
	}
	return escaped
}

// parameters returns those of a message's number fields that are set, under their names in the JSON API.
func parameters(m pb.Message, fields ...string) url.Values {
	query := url.Values{}
	for _, field := range fields {
		words := strings.Split(field, "_")
		for i, word := range words[1:] {
			words[i+1] = strings.ToUpper(word[:1]) + word[1:]
		}
		if m.Has(field) {
			query.Set(strings.Join(words, ""), strconv.FormatInt(m.Int(field), 10))
		}
	}
	return query
}

func (r rpc) newCall(method, escapedPath string, query url.Values) *call {
	ctx := r.stream.Context()
	request := (&http.Request{Method: method, URL: &url.URL{RawPath: escapedPath}, Header: http.Header{}, Body: http.NoBody}).WithContext(ctx)
	request.URL.Path, _ = url.PathUnescape(escapedPath)
	for _, name := range []string{"Authorization", "X-Goog-User-Project"} {
		request.Header[name] = metadata.ValueFromIncomingContext(ctx, strings.ToLower(name))
	}
	return &call{w: lostReply{}, r: request, server: r.server, query: query, rpc: new(outcome)}
}

func withBody[T any](c *call, body T) *call {
	text, _ := json.Marshal(body)
	c.r.Body = io.NopCloser(bytes.NewReader(text))
	return c
}

// forward answers c as the JSON API would.
func (c *call) forward() error { return c.run(c.route()) }

// run is answer for gRPC, and returns the call's status.
func (c *call) run(kind Kind, bucket string, handle func()) (err error) {
	defer func() {
		cause := recover()
		if broken, _ := cause.(error); errors.Is(broken, http.ErrAbortHandler) {
			err = status.Error(codes.Unavailable, "The connection broke.")
		} else if cause != nil {
			panic(cause)
		}
	}()
	c.answer(kind, bucket, handle)
	if c.rpc.status != 0 {
		return status.Error(codesByStatus[c.rpc.status], c.rpc.message)
	}
	return status.FromContextError(c.r.Context().Err()).Err()
}
