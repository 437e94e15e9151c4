package gcsclient

import (
	"context"
	"net/url"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/cistern-fs/cistern/internal/bucket"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

var listedPaths = []string{"name", "size", "generation", "metageneration", "checksums", "update_time", "finalize_time", "metadata"}

// rpcProtocol sends the requests to one bucket over gRPC.
type rpcProtocol struct {
	*channel
	*bucketInfo
	path string // the bucket's resource name
}

// routed names the bucket in the header by which the service routes a call.
func (h *rpcProtocol) routed(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, routingHeader, "bucket="+url.QueryEscape(h.path))
}

func (h *rpcProtocol) call(ctx context.Context, method string, request pb.Message, replyType string) (pb.Message, error) {
	reply := pb.New(replyType)
	return reply, h.data.Invoke(h.routed(ctx), pb.Service+method, request.Proto(), reply.Proto())
}

// object makes a call whose reply is an object.
func (h *rpcProtocol) object(ctx context.Context, method string, request pb.Message) (*bucket.Object, error) {
	reply, err := h.call(ctx, method, request, "Object")
	if err != nil {
		return nil, err
	}
	return h.fromMessage(reply)
}

func checksumIn(object pb.Message) (crc objectCRC) {
	crc.sum, crc.known = object.Child("checksums").CRC32C()
	return crc
}

func (h *rpcProtocol) listedObject(m pb.Message) bucket.Object {
	return bucket.Object{
		Name: m.Text("name"), Version: h.version(m.Int("generation"), m.Int("size"), checksumIn(m), m.Has("finalize_time")), AttrsID: bucket.AttrsID(m.Int("metageneration")),
		Retained: m.Has("retention_expire_time") || m.Bool("event_based_hold"),
		Updated:  m.Time("update_time"), Attrs: bucket.Attrs{Metadata: m.Map("metadata")},
	}
}

// headerFields ties the content headers to their fields in a message.
func headerFields(a *bucket.Attrs) map[string]*string {
	return map[string]*string{
		"content_type": &a.ContentType, "content_encoding": &a.ContentEncoding, "content_language": &a.ContentLanguage,
		"content_disposition": &a.ContentDisposition, "cache_control": &a.CacheControl,
	}
}

func (h *rpcProtocol) fromMessage(m pb.Message) (*bucket.Object, error) {
	o := h.listedObject(m)
	if o.Name == "" {
		return nil, errEmptyReply
	}
	for field, value := range headerFields(&o.Attrs) {
		*value = m.Text(field)
	}
	if m.Has("custom_time") {
		o.CustomTime = m.Time("custom_time").Format(time.RFC3339Nano)
	}
	o.StorageClass, o.KMSKey = m.Text("storage_class"), keyAlone(m.Text("kms_key"))
	for control := range m.Children("acl") {
		o.ACL = append(o.ACL, bucket.Grant{Entity: control.Text("entity"), Role: control.Text("role")})
	}
	return &o, nil
}

func (h *rpcProtocol) describeIn(m pb.Message, name string, a bucket.Attrs) {
	m.SetText("bucket", h.path).SetText("name", name).SetMap("metadata", a.Metadata)
	m.SetText("storage_class", a.StorageClass).SetText("kms_key", a.KMSKey).SetTime("custom_time", parseTime(a.CustomTime))
	for field, value := range headerFields(&a) {
		m.SetText(field, *value)
	}
	for _, g := range a.ACL {
		m.Add("acl").SetText("entity", g.Entity).SetText("role", g.Role)
	}
}

func setPreconditions(m pb.Message, t bucket.Target) {
	m.SetInt("if_generation_match", int64(t.IfVersion))
	if t.IfAttrs != 0 {
		m.SetInt("if_metageneration_match", int64(t.IfAttrs))
	}
}

func (h *rpcProtocol) stat(ctx context.Context, name string) (*bucket.Object, error) {
	request := pb.New("GetObjectRequest").SetText("bucket", h.path).SetText("object", name)
	request.Edit("read_mask").AddTexts("paths", "*") // without a mask the access control list is left out
	return h.object(ctx, "GetObject", request)
}

func (h *rpcProtocol) list(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	request := pb.New("ListObjectsRequest").SetText("parent", h.path).SetText("prefix", q.Prefix).SetText("page_token", q.PageToken)
	request.SetText("lexicographic_start", q.From).SetText("lexicographic_end", q.Before).SetInt("page_size", int64(q.Limit))
	request.Edit("read_mask").AddTexts("paths", listedPaths...)
	if q.Shallow {
		request.SetText("delimiter", "/").SetBool("include_trailing_delimiter", true).SetBool("include_folders_as_prefixes", h.listsFolders())
	}
	reply, err := h.call(ctx, "ListObjects", request, "ListObjectsResponse")
	if err != nil {
		return nil, err
	}
	page := &bucket.Page{Prefixes: reply.Texts("prefixes"), NextToken: reply.Text("next_page_token")}
	for m := range reply.Children("objects") {
		page.Objects = append(page.Objects, h.listedObject(m))
	}
	return page, nil
}

func (h *rpcProtocol) compose(ctx context.Context, t bucket.Target, sources []bucket.Ref) (*bucket.Object, error) {
	request := pb.New("ComposeObjectRequest").SetText("kms_key", t.KMSKey)
	h.describeIn(request.Edit("destination"), t.Name, t.Attrs)
	setPreconditions(request, t)
	for _, s := range sources {
		request.Add("source_objects").SetText("name", s.Name).SetInt("generation", int64(s.VersionID))
	}
	return h.object(ctx, "ComposeObject", request)
}

// patch names each key in the mask. One that the object in the request lacks is removed.
func (h *rpcProtocol) patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
	request := pb.New("UpdateObjectRequest").SetInt("if_generation_match", int64(p.VersionID))
	mask := request.Edit("update_mask")
	var attrs bucket.Attrs
	if p.Headers != nil {
		attrs = *p.Headers
		for field := range headerFields(&attrs) {
			mask.AddTexts("paths", field)
		}
	}
	if attrs.CustomTime != "" { // the service refuses to clear it
		mask.AddTexts("paths", "custom_time")
	}
	if p.ACL != nil {
		mask.AddTexts("paths", "acl")
	}
	attrs.StorageClass, attrs.KMSKey, attrs.Metadata, attrs.ACL = "", "", map[string]string{}, p.ACL
	for key, value := range p.Set {
		attrs.Metadata[key] = value
		mask.AddTexts("paths", "metadata."+key)
	}
	for _, key := range p.Remove {
		delete(attrs.Metadata, key)
		mask.AddTexts("paths", "metadata."+key)
	}
	h.describeIn(request.Edit("object"), p.Name, attrs)
	return h.object(ctx, "UpdateObject", request)
}

func (h *rpcProtocol) move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	request := pb.New("MoveObjectRequest").SetText("bucket", h.path).SetText("source_object", m.Name).SetText("destination_object", m.To)
	request.SetInt("if_source_generation_match", int64(m.VersionID)).SetInt("if_generation_match", int64(m.IfVersion))
	return h.object(ctx, "MoveObject", request)
}

func (h *rpcProtocol) delete(ctx context.Context, s bucket.Ref) error {
	request := pb.New("DeleteObjectRequest").SetText("bucket", h.path).SetText("object", s.Name).SetInt("if_generation_match", int64(s.VersionID))
	if s.Disposable {
		request.SetInt("generation", int64(s.VersionID))
	}
	return h.data.Invoke(h.routed(ctx), pb.Service+"DeleteObject", request.Proto(), new(emptypb.Empty))
}
