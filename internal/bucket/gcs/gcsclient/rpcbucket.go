package gcsclient

import (
	"context"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/iam/apiv1/iampb"
	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/storage/control/apiv2/controlpb"
	"google.golang.org/grpc/codes"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

func (h *rpcProtocol) controlAPI() controlpb.StorageControlClient {
	return controlpb.NewStorageControlClient(h.control)
}

func (h *rpcProtocol) layout(ctx context.Context, prefix string) (gcs.Layout, error) {
	r, err := h.controlAPI().GetStorageLayout(h.routed(ctx), &controlpb.GetStorageLayoutRequest{Name: h.path + "/storageLayout", Prefix: prefix})
	return gcs.Layout{Hierarchical: r.GetHierarchicalNamespace().GetEnabled(), Zonal: r.GetLocationType() == zonalLocation}, err
}

func (h *rpcProtocol) hasPermission(ctx context.Context, permission string) (bool, error) {
	reply := new(iampb.TestIamPermissionsResponse)
	err := h.data.Invoke(h.routed(ctx), pb.Service+"TestIamPermissions", &iampb.TestIamPermissionsRequest{Resource: h.path, Permissions: []string{permission}}, reply)
	return slices.Contains(reply.GetPermissions(), permission), err
}

func (h *rpcProtocol) retains(ctx context.Context) (bool, error) {
	r, err := h.call(ctx, "GetBucket", pb.New("GetBucketRequest").SetText("name", h.path), "Bucket")
	return err == nil && (r.Child("retention_policy").Child("retention_duration").Int("seconds") > 0 || r.Bool("default_event_based_hold")), err
}

func (h *rpcProtocol) folderPath(name string) string { return h.path + "/folders/" + name }

func (h *rpcProtocol) statFolder(ctx context.Context, name string) (time.Time, error) {
	folder, err := h.controlAPI().GetFolder(h.routed(ctx), &controlpb.GetFolderRequest{Name: h.folderPath(name)})
	return createTime(folder), err
}

func (h *rpcProtocol) listFolders(ctx context.Context, q bucket.Query, created map[string]time.Time) (next string, err error) {
	reply, err := h.controlAPI().ListFolders(h.routed(ctx), &controlpb.ListFoldersRequest{
		Parent: h.path, Prefix: q.Prefix, Delimiter: "/", LexicographicStart: q.From, LexicographicEnd: q.Before, PageSize: int32(q.Limit), PageToken: q.PageToken,
	})
	for _, folder := range reply.GetFolders() {
		created[strings.TrimPrefix(folder.GetName(), h.folderPath(""))] = createTime(folder)
	}
	return reply.GetNextPageToken(), err
}

// createTime is zero if the reply has none.
func createTime(folder *controlpb.Folder) time.Time {
	if folder.GetCreateTime() == nil {
		return time.Time{}
	}
	return folder.GetCreateTime().AsTime()
}

func (h *rpcProtocol) createFolder(ctx context.Context, name string) error {
	request := &controlpb.CreateFolderRequest{Parent: h.path, Folder: new(controlpb.Folder), FolderId: name, Recursive: true}
	_, err := h.controlAPI().CreateFolder(h.routed(ctx), request)
	return err
}

func (h *rpcProtocol) deleteFolder(ctx context.Context, name string) error {
	_, err := h.controlAPI().DeleteFolder(h.routed(ctx), &controlpb.DeleteFolderRequest{Name: h.folderPath(name)})
	return err
}

func (h *rpcProtocol) renameFolder(ctx context.Context, from, to string) (operation, error) {
	op, err := h.controlAPI().RenameFolder(h.routed(ctx), &controlpb.RenameFolderRequest{Name: h.folderPath(from), DestinationFolderId: to})
	return fromRPCOperation(op), err
}

func (h *rpcProtocol) poll(ctx context.Context, name string) (operation, error) {
	op, err := longrunningpb.NewOperationsClient(h.control).GetOperation(h.routed(ctx), &longrunningpb.GetOperationRequest{Name: name})
	return fromRPCOperation(op), err
}

func fromRPCOperation(op *longrunningpb.Operation) operation {
	return operation{name: op.GetName(), done: op.GetDone(), code: codes.Code(op.GetError().GetCode()), message: op.GetError().GetMessage()}
}
