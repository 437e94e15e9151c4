package gcssim

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/emptypb"

	pb "github.com/cistern-fs/cistern/internal/bucket/gcs/storageproto"
)

var preconditions = []string{"if_generation_match", "if_metageneration_match"}

// describe fills m with what the bucket says of an object.
func (b *Bucket) describe(m pb.Message, o *Object, withChecksum bool) pb.Message {
	o = b.stated(o)
	m.SetText("bucket", pb.Buckets+b.Name).SetText("name", o.Name).SetInt("size", o.Size).SetMap("metadata", o.Metadata)
	m.SetInt("generation", o.Generation).SetInt("metageneration", o.Metageneration).SetText("storage_class", o.StorageClass)
	m.SetText("content_type", o.ContentType).SetText("content_encoding", o.ContentEncoding).SetText("content_language", o.ContentLanguage)
	m.SetText("content_disposition", o.ContentDisposition).SetText("cache_control", o.CacheControl)
	updated := o.Updated.Truncate(time.Millisecond)
	m.SetTime("update_time", updated).SetTime("custom_time", o.customTime())
	if !o.Unfinalized {
		m.SetTime("finalize_time", updated)
	}
	if o.KMSKey != "" {
		m.SetText("kms_key", o.KMSKey+keyVersions+"1")
	}
	if withChecksum && !b.isLocked(o) {
		m.Edit("checksums").SetCRC32C(o.CRC32C)
	}
	return m
}

// attrsIn returns the writable part of an object in a request.
func attrsIn(m pb.Message) attrs {
	a := attrs{
		Name: m.Text("name"), ContentType: m.Text("content_type"), ContentEncoding: m.Text("content_encoding"), ContentLanguage: m.Text("content_language"),
		ContentDisposition: m.Text("content_disposition"), CacheControl: m.Text("cache_control"), StorageClass: m.Text("storage_class"),
		Metadata: map[string]*string{},
	}
	if m.Has("custom_time") {
		a.CustomTime = m.Time("custom_time").Format(time.RFC3339Nano)
	}
	for key, value := range m.Map("metadata") {
		a.Metadata[key] = &value
	}
	for control := range m.Children("acl") {
		a.ACL = append(a.ACL, Grant{Entity: control.Text("entity"), Role: control.Text("role")})
	}
	return a
}

// replyWithObject forwards c, and sends the object that it gave.
func (r rpc) replyWithObject(c *call) error {
	err := c.forward()
	if err != nil {
		return err
	}
	reply := c.bucket.describe(pb.New("Object"), c.rpc.object, true)
	for i := 0; i < len(c.rpc.object.ACL) && c.query.Get("projection") == "full"; i++ {
		reply.Add("acl").SetText("entity", c.rpc.object.ACL[i].Entity).SetText("role", c.rpc.object.ACL[i].Role)
	}
	return r.stream.SendMsg(reply.Proto())
}

func (r rpc) getObject() error {
	m, err := r.receive("GetObjectRequest")
	if err != nil {
		return err
	}
	query := parameters(m, append(preconditions, "generation")...)
	if slices.Contains(m.Child("read_mask").Texts("paths"), "*") {
		query.Set("projection", "full")
	}
	return r.replyWithObject(r.newCall(http.MethodGet, apiPath(m.Text("bucket"), "o", m.Text("object")), query))
}

func (r rpc) listObjects() error {
	m, err := r.receive("ListObjectsRequest")
	if err != nil {
		return err
	}
	c := r.newCall(http.MethodGet, apiPath(m.Text("parent"), "o"), url.Values{
		"prefix": {m.Text("prefix")}, "delimiter": {m.Text("delimiter")}, "pageToken": {m.Text("page_token")},
		"startOffset": {m.Text("lexicographic_start")}, "endOffset": {m.Text("lexicographic_end")},
		"maxResults":               {strconv.FormatInt(m.Int("page_size"), 10)},
		"includeTrailingDelimiter": {strconv.FormatBool(m.Bool("include_trailing_delimiter"))},
		"includeFoldersAsPrefixes": {strconv.FormatBool(m.Bool("include_folders_as_prefixes"))},
	})
	err = c.forward()
	if err != nil {
		return err
	}
	page := c.rpc.page
	reply := pb.New("ListObjectsResponse").SetText("next_page_token", page.NextPageToken).AddTexts("prefixes", page.Prefixes...)
	for _, o := range page.Items {
		c.bucket.describe(reply.Add("objects"), o, o.KMSKey == "" && !c.bucket.ManagedKey)
	}
	return r.stream.SendMsg(reply.Proto())
}

func (r rpc) updateObject() error {
	m, err := r.receive("UpdateObjectRequest")
	if err != nil {
		return err
	}
	object := m.Child("object")
	given := attrsIn(object)
	headers := map[string][2]string{
		"content_type": {"contentType", given.ContentType}, "content_encoding": {"contentEncoding", given.ContentEncoding},
		"content_language": {"contentLanguage", given.ContentLanguage}, "content_disposition": {"contentDisposition", given.ContentDisposition},
		"cache_control": {"cacheControl", given.CacheControl}, "custom_time": {"customTime", given.CustomTime},
	}
	patch, metadata := map[string]json.RawMessage{}, map[string]*string{}
	for _, field := range m.Child("update_mask").Texts("paths") {
		key, isKey := strings.CutPrefix(field, "metadata.")
		switch header := headers[field]; {
		case isKey:
			metadata[key] = given.Metadata[key]
		case field == "acl":
			patch[field], _ = json.Marshal(given.ACL)
		case header[1] == "":
			patch[header[0]] = json.RawMessage("null")
		default:
			patch[header[0]], _ = json.Marshal(header[1])
		}
	}
	patch["metadata"], _ = json.Marshal(metadata)
	return r.replyWithObject(withBody(r.newCall(http.MethodPatch, apiPath(object.Text("bucket"), "o", given.Name), parameters(m, preconditions...)), patch))
}

func (r rpc) moveObject() error {
	m, err := r.receive("MoveObjectRequest")
	if err != nil {
		return err
	}
	path := apiPath(m.Text("bucket"), "o", m.Text("source_object"), "moveTo", "o", m.Text("destination_object"))
	return r.replyWithObject(r.newCall(http.MethodPost, path, parameters(m, append(preconditions, "if_source_generation_match", "if_source_metageneration_match")...)))
}

func (r rpc) composeObject() error {
	m, err := r.receive("ComposeObjectRequest")
	if err != nil {
		return err
	}
	type source struct {
		Name       string
		Generation int64 `json:",omitempty"`
	}
	var body struct {
		Destination   attrs
		SourceObjects []source
	}
	body.Destination = attrsIn(m.Child("destination"))
	for s := range m.Children("source_objects") {
		body.SourceObjects = append(body.SourceObjects, source{s.Text("name"), s.Int("generation")})
	}
	query := parameters(m, preconditions...)
	query.Set("kmsKeyName", m.Text("kms_key"))
	return r.replyWithObject(withBody(r.newCall(http.MethodPost, apiPath(m.Child("destination").Text("bucket"), "o", body.Destination.Name, "compose"), query), body))
}

func (r rpc) deleteObject() error {
	m, err := r.receive("DeleteObjectRequest")
	if err == nil {
		err = r.newCall(http.MethodDelete, apiPath(m.Text("bucket"), "o", m.Text("object")), parameters(m, append(preconditions, "generation")...)).forward()
	}
	if err != nil {
		return err
	}
	return r.stream.SendMsg(new(emptypb.Empty))
}
