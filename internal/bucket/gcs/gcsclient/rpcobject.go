package gcsclient

import (
	"cmp"
	"context"
	"net/url"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/cistern-fs/cistern/internal/bucket"
	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

var listedPaths = []string{"name", "size", "generation", "metageneration", "checksums", "update_time", "finalize_time", "metadata"}

// rpcHandle is one bucket, over gRPC.
type rpcHandle struct {
	*channel
	*place
	path string // the bucket's resource name
}

func (ch *channel) bucket(p *place) *rpcHandle {
	return &rpcHandle{channel: ch, place: p, path: pb.Buckets + p.name}
}

// routed names the bucket in the header by which the service routes a call.
func (h *rpcHandle) routed(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, routingHeader, "bucket="+url.QueryEscape(h.path))
}

func (h *rpcHandle) call(ctx context.Context, method string, request pb.Message, replyType string) (pb.Message, error) {
	reply := pb.New(replyType)
	return reply, h.data.Invoke(h.routed(ctx), pb.Service+method, request.Proto(), reply.Proto())
}

// change makes a call that returns an object, unless one of names cannot be sent.
func (h *rpcHandle) change(ctx context.Context, method string, request pb.Message, names ...string) (*bucket.Object, error) {
	for _, name := range names {
		err := checkName(name)
		if err != nil {
			return nil, err
		}
	}
	reply, err := h.call(ctx, method, request, "Object")
	if err != nil {
		return nil, err
	}
	return h.fromMessage(reply)
}

func (p *place) listedObject(m pb.Message) bucket.Object {
	var crc checksum
	crc.sum, crc.known = m.Child("checksums").CRC32C()
	return bucket.Object{
		Name: m.Text("name"), Version: p.version(m.Int("generation"), m.Int("size"), crc, m.Has("finalize_time")), AttrsID: bucket.AttrsID(m.Int("metageneration")),
		Updated: m.Time("update_time"), Attrs: bucket.Attrs{Metadata: m.Map("metadata")},
	}
}

// headerFields ties the content headers to their fields in a message.
func headerFields(a *bucket.Attrs) map[string]*string {
	return map[string]*string{
		"content_type": &a.ContentType, "content_encoding": &a.ContentEncoding, "content_language": &a.ContentLanguage,
		"content_disposition": &a.ContentDisposition, "cache_control": &a.CacheControl,
	}
}

func (p *place) fromMessage(m pb.Message) (*bucket.Object, error) {
	o := p.listedObject(m)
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

// customTime returns the zero time if there is none.
func customTime(a bucket.Attrs) time.Time {
	t, _ := time.Parse(time.RFC3339, a.CustomTime)
	return t
}

func (h *rpcHandle) describeIn(m pb.Message, name string, a bucket.Attrs) {
	m.SetText("bucket", h.path).SetText("name", name).SetMap("metadata", a.Metadata)
	m.SetText("storage_class", a.StorageClass).SetText("kms_key", a.KMSKey).SetTime("custom_time", customTime(a))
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

func (h *rpcHandle) Stat(ctx context.Context, name string) (*bucket.Object, error) {
	return h.statAndMeasure(ctx, h, name)
}

func (h *rpcHandle) stat(ctx context.Context, name string) (*bucket.Object, error) {
	request := pb.New("GetObjectRequest").SetText("bucket", h.path).SetText("object", name)
	request.Edit("read_mask").AddTexts("paths", "*") // without a mask the access control list is left out
	return h.change(ctx, "GetObject", request)
}

func (h *rpcHandle) List(ctx context.Context, q bucket.Query) (*bucket.Page, error) {
	request := pb.New("ListObjectsRequest").SetText("parent", h.path).SetText("prefix", q.Prefix).SetText("page_token", q.PageToken)
	request.SetText("lexicographic_start", q.From).SetText("lexicographic_end", q.Before).SetInt("page_size", int64(cmp.Or(q.Limit, bucket.MaxPage)))
	request.Edit("read_mask").AddTexts("paths", listedPaths...)
	if q.Shallow {
		request.SetText("delimiter", "/").SetBool("include_trailing_delimiter", true).SetBool("include_folders_as_prefixes", h.listsFolders())
	}
	reply, err := h.call(ctx, "ListObjects", request, "ListObjectsResponse")
	if err != nil {
		return nil, h.failed(ctx, "list", q.Prefix, err)
	}
	page := &bucket.Page{Prefixes: reply.Texts("prefixes"), NextToken: reply.Text("next_page_token")}
	for m := range reply.Children("objects") {
		page.Objects = append(page.Objects, h.listedObject(m))
	}
	return h.withFolderTimes(ctx, q.Prefix, inOrder(page), h.listFolders)
}

func (h *rpcHandle) Compose(ctx context.Context, t bucket.Target, sources []bucket.Ref, c bucket.Content) (*bucket.Object, error) {
	request := pb.New("ComposeObjectRequest").SetText("kms_key", t.KMSKey)
	h.describeIn(request.Edit("destination"), t.Name, t.Attrs)
	setPreconditions(request, t)
	for _, s := range sources {
		request.Add("source_objects").SetText("name", s.Name).SetInt("generation", int64(s.VersionID))
	}
	o, err := h.change(ctx, "ComposeObject", request, t.Name)
	if err == nil {
		o, err = verified(o, c)
	}
	return o, h.failed(ctx, "compose", t.Name, err)
}

// Patch names each key in the mask. One that the object in the request lacks is removed.
func (h *rpcHandle) Patch(ctx context.Context, p bucket.Patch) (*bucket.Object, error) {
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
	o, err := h.change(ctx, "UpdateObject", request, p.Name)
	return o, h.failed(ctx, "update", p.Name, err)
}

func (h *rpcHandle) Move(ctx context.Context, m bucket.Move) (*bucket.Object, error) {
	request := pb.New("MoveObjectRequest").SetText("bucket", h.path).SetText("source_object", m.Name).SetText("destination_object", m.To)
	request.SetInt("if_source_generation_match", int64(m.VersionID)).SetInt("if_generation_match", int64(m.IfVersion))
	o, err := h.change(ctx, "MoveObject", request, m.Name, m.To)
	if err != nil {
		return nil, h.failed(ctx, "move", m.Name, err)
	}
	o.Version = m.Becomes(o.Version)
	return o, nil
}

func (h *rpcHandle) Delete(ctx context.Context, s bucket.Ref) error {
	request := pb.New("DeleteObjectRequest").SetText("bucket", h.path).SetText("object", s.Name).SetInt("if_generation_match", int64(s.VersionID))
	if s.Disposable {
		request.SetInt("generation", int64(s.VersionID))
	}
	err := checkName(s.Name)
	if err == nil {
		err = h.data.Invoke(h.routed(ctx), pb.Service+"DeleteObject", request.Proto(), new(emptypb.Empty))
	}
	return h.failed(ctx, "delete", s.Name, err)
}
