package gcsclient

import (
	"context"
	"errors"
	"time"

	"cloud.google.com/go/iam/apiv1/iampb"
	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/storage/control/apiv2/controlpb"
	"google.golang.org/grpc/codes"

	"github.com/cistern-fs/cistern/internal/bucket"
	"github.com/cistern-fs/cistern/internal/bucket/gcs"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

func (h *rpcHandle) controlAPI() controlpb.StorageControlClient {
	return controlpb.NewStorageControlClient(h.control)
}

func (h *rpcHandle) Layout(ctx context.Context, prefix string) (gcs.Layout, error) {
	return h.findLayout(ctx, h, prefix)
}

func (h *rpcHandle) fetchLayout(ctx context.Context, prefix string) (gcs.Layout, error) {
	r, err := h.controlAPI().GetStorageLayout(h.routed(ctx), &controlpb.GetStorageLayoutRequest{Name: h.path + "/storageLayout", Prefix: prefix})
	return gcs.Layout{Hierarchical: r.GetHierarchicalNamespace().GetEnabled(), Zonal: r.GetLocationType() == zonalLocation}, err
}

func (h *rpcHandle) heldPermissions(ctx context.Context, wanted []string) ([]string, error) {
	reply := new(iampb.TestIamPermissionsResponse)
	err := h.data.Invoke(h.routed(ctx), pb.Service+"TestIamPermissions", &iampb.TestIamPermissionsRequest{Resource: h.path, Permissions: wanted}, reply)
	return reply.GetPermissions(), err
}

func (h *rpcHandle) Terms(ctx context.Context) (gcs.Terms, error) {
	r, err := h.call(ctx, "GetBucket", pb.New("GetBucketRequest").SetText("name", h.path), "Bucket")
	if err != nil {
		return gcs.Terms{}, h.failed(ctx, "describe", "", err)
	}
	retains := func(policy string) bool { return r.Child(policy).Child("retention_duration").Int("seconds") > 0 }
	return gcs.Terms{
		StorageClass: r.Text("storage_class"),
		Autoclass:    r.Child("autoclass").Bool("enabled"),
		SoftDelete:   retains("soft_delete_policy"),
		Retention:    retains("retention_policy") || r.Bool("default_event_based_hold"),
	}, nil
}

func (h *rpcHandle) folderPath(name string) string { return h.path + "/folders/" + name }

func (h *rpcHandle) StatFolder(ctx context.Context, name string) (time.Time, error) {
	if checkName(name) != nil {
		return time.Time{}, h.describe("stat folder", name, bucket.ErrNotFound)
	}
	folder, err := h.controlAPI().GetFolder(h.routed(ctx), &controlpb.GetFolderRequest{Name: h.folderPath(name)})
	return rpcCreateTime(folder), h.failed(ctx, "stat folder", name, err)
}

func (h *rpcHandle) CreateFolder(ctx context.Context, name string) error {
	err := checkName(name)
	if err == nil {
		request := &controlpb.CreateFolderRequest{Parent: h.path, Folder: new(controlpb.Folder), FolderId: name, Recursive: true}
		_, err = h.controlAPI().CreateFolder(h.routed(ctx), request)
	}
	return h.failed(ctx, "create folder", name, err)
}

func (h *rpcHandle) DeleteFolder(ctx context.Context, name string) error {
	err := checkName(name)
	if err == nil {
		_, err = h.controlAPI().DeleteFolder(h.routed(ctx), &controlpb.DeleteFolderRequest{Name: h.folderPath(name)})
	}
	if hasCode(err, codes.FailedPrecondition) { // the request has none but that the folder be empty
		return h.describe("delete folder", name, bucket.ErrNotEmpty)
	}
	return h.failed(ctx, "delete folder", name, err)
}

func (h *rpcHandle) RenameFolder(ctx context.Context, from, to string) error {
	err := errors.Join(checkName(from), checkName(to))
	if err != nil {
		return h.failed(ctx, "rename folder", from, err)
	}
	op, err := h.controlAPI().RenameFolder(h.routed(ctx), &controlpb.RenameFolderRequest{Name: h.folderPath(from), DestinationFolderId: to})
	if err == nil {
		err = await(ctx, fromRPCOperation(op), h.poll)
	}
	return h.failed(ctx, "rename folder", from, err)
}

func (h *rpcHandle) poll(ctx context.Context, name string) (operation, error) {
	op, err := longrunningpb.NewOperationsClient(h.control).GetOperation(h.routed(ctx), &longrunningpb.GetOperationRequest{Name: name})
	return fromRPCOperation(op), err
}

func fromRPCOperation(op *longrunningpb.Operation) operation {
	return operation{name: op.GetName(), done: op.GetDone(), code: codes.Code(op.GetError().GetCode()), message: op.GetError().GetMessage()}
}
