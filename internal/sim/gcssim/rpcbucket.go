package gcssim

import (
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/iam/apiv1/iampb"
	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/storage/control/apiv2/controlpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

// unary receives request, forwards the call that start makes of it, and sends what reply makes of that.
func (r rpc) unary(request proto.Message, start func() *call, reply func(*call) proto.Message) error {
	err := r.stream.RecvMsg(request)
	if err != nil {
		return err
	}
	c := start()
	err = c.forward()
	if err != nil {
		return err
	}
	return r.stream.SendMsg(reply(c))
}

func (r rpc) getBucket() error {
	m := pb.New("GetBucketRequest")
	return r.unary(m.Proto(), func() *call { return r.newCall(http.MethodGet, apiPath(m.Text("name")), nil) }, func(c *call) proto.Message {
		described := pb.New("Bucket").SetText("name", m.Text("name")).SetText("storage_class", defaultClass)
		described.Edit("retention_policy").Edit("retention_duration").SetInt("seconds", c.bucket.retentionSeconds())
		return described.Proto()
	})
}

func (r rpc) testIamPermissions() error {
	m := new(iampb.TestIamPermissionsRequest)
	return r.unary(m, func() *call {
		return r.newCall(http.MethodGet, apiPath(m.GetResource(), "iam", "testPermissions"), nil)
	},
		func(c *call) proto.Message {
			return &iampb.TestIamPermissionsResponse{Permissions: c.held(m.GetPermissions())}
		})
}

func (r rpc) getStorageLayout() error {
	m := new(controlpb.GetStorageLayoutRequest)
	return r.unary(m, func() *call { return r.newCall(http.MethodGet, apiPath(m.GetName(), "storageLayout"), nil) }, func(c *call) proto.Message {
		layout := c.bucket.layout()
		return &controlpb.StorageLayout{
			Name: m.GetName(), Location: layout.Location, LocationType: layout.LocationType,
			HierarchicalNamespace: &controlpb.StorageLayout_HierarchicalNamespace{Enabled: layout.HierarchicalNamespace.Enabled},
		}
	})
}

// folderPath is the path in the JSON API of a folder that a resource name holds.
func folderPath(resource string, more ...string) string {
	_, rest := bucketIn(resource)
	return apiPath(resource, append([]string{"folders", strings.TrimPrefix(rest, "folders/")}, more...)...)
}

func folderMessage(c *call) proto.Message { return c.rpc.folders.Items[0].message() }

func (f folderResource) message() *controlpb.Folder {
	created, _ := time.Parse(timeFormat, f.CreateTime)
	return &controlpb.Folder{Name: pb.Buckets + f.Bucket + "/folders/" + f.Name, Metageneration: 1, CreateTime: timestamppb.New(created)}
}

func (r rpc) listFolders() error {
	m := new(controlpb.ListFoldersRequest)
	return r.unary(m, func() *call {
		return r.newCall(http.MethodGet, apiPath(m.GetParent(), "folders"), url.Values{
			"prefix": {m.GetPrefix()}, "delimiter": {m.GetDelimiter()}, "pageToken": {m.GetPageToken()}, "pageSize": {strconv.Itoa(int(m.GetPageSize()))},
			"startOffset": {m.GetLexicographicStart()}, "endOffset": {m.GetLexicographicEnd()},
		})
	}, func(c *call) proto.Message {
		reply := &controlpb.ListFoldersResponse{NextPageToken: c.rpc.folders.NextPageToken}
		for _, folder := range c.rpc.folders.Items {
			reply.Folders = append(reply.Folders, folder.message())
		}
		return reply
	})
}

func (r rpc) getFolder() error {
	m := new(controlpb.GetFolderRequest)
	return r.unary(m, func() *call { return r.newCall(http.MethodGet, folderPath(m.GetName()), nil) }, folderMessage)
}

func (r rpc) createFolder() error {
	m := new(controlpb.CreateFolderRequest)
	return r.unary(m, func() *call {
		c := r.newCall(http.MethodPost, apiPath(m.GetParent(), "folders"), url.Values{"recursive": {strconv.FormatBool(m.GetRecursive())}})
		return withBody(c, folderResource{Name: m.GetFolderId()})
	}, folderMessage)
}

func (r rpc) deleteFolder() error {
	m := new(controlpb.DeleteFolderRequest)
	err := r.unary(m, func() *call { return r.newCall(http.MethodDelete, folderPath(m.GetName()), nil) }, func(*call) proto.Message { return new(emptypb.Empty) })
	if refusal := status.Convert(err); refusal.Code() == codes.AlreadyExists { // the one conflict that has another code
		return status.Error(codes.FailedPrecondition, refusal.Message())
	}
	return err
}

func (r rpc) renameFolder() error {
	m := new(controlpb.RenameFolderRequest)
	return r.unary(m, func() *call {
		return r.newCall(http.MethodPost, folderPath(m.GetName(), "renameTo", "folders", m.GetDestinationFolderId()), nil)
	}, func(c *call) proto.Message { return &longrunningpb.Operation{Name: c.rpc.operation} })
}

func (r rpc) getOperation() error {
	m := new(longrunningpb.GetOperationRequest)
	return r.unary(m, func() *call {
		_, rest := bucketIn(m.GetName())
		return r.newCall(http.MethodGet, apiPath(m.GetName(), strings.Split(rest, "/")...), nil)
	}, func(c *call) proto.Message {
		result, _ := anypb.New(new(controlpb.Folder))
		return &longrunningpb.Operation{Name: c.rpc.operation, Done: true, Result: &longrunningpb.Operation_Response{Response: result}}
	})
}
