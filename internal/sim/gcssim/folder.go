package gcssim

import (
	"crypto/rand"
	"encoding/json"
	"net/http"
	"strings"
)

type folderResource struct {
	Kind           string `json:"kind"`
	ID             string `json:"id"`
	Bucket         string `json:"bucket"`
	Name           string `json:"name"`
	Metageneration string `json:"metageneration"`
	CreateTime     string `json:"createTime"`
	UpdateTime     string `json:"updateTime"`
}

type operationResource struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
	Done bool   `json:"done"`
}

func (c *call) routeFolder(p []string) (Kind, func()) {
	var (
		kind   Kind
		handle func()
	)
	switch method := c.r.Method; {
	case len(p) == 2 && method == http.MethodGet:
		c.object = c.query.Get("prefix")
		kind, handle = List, c.needing(MayList, c.listFolders)
	case len(p) == 2 && method == http.MethodPost:
		// The name is in the body, and a fault rule wants it. A bad body leaves it empty.
		c.object = folderInBody(c.r)
		kind, handle = Write, c.needing(MayCreate, c.insertFolder)
	case len(p) == 3 && method == http.MethodGet:
		kind, handle = Stat, c.needing(MayGet, c.getFolder)
	case len(p) == 3 && method == http.MethodDelete:
		kind, handle = Write, c.needing(MayDelete, c.deleteFolder)
	case len(p) == 6 && method == http.MethodPost && p[3] == "renameTo":
		kind, handle = Write, c.needing(MayCreate|MayDelete, c.renameFolder)
	default:
		return Other, c.unsupported
	}
	return kind, func() {
		if !c.bucket.hierarchical {
			c.fail(http.StatusBadRequest, "The bucket does not support hierarchical namespace.")
			return
		}
		c.bucket.mu.Lock() // for every handler below but getOperation
		defer c.bucket.mu.Unlock()
		handle()
	}
}

func folderInBody(r *http.Request) string {
	var body struct{ Name string }
	_ = json.NewDecoder(r.Body).Decode(&body)
	return body.Name
}

func (c *call) folder(name string) folderResource {
	made := c.bucket.folders.values[name].Format(timeFormat)
	return folderResource{
		Kind: "storage#folder", ID: c.bucket.Name + "/" + name, Bucket: c.bucket.Name, Name: name,
		Metageneration: "1", CreateTime: made, UpdateTime: made,
	}
}

// folderExists replies 404 unless name is a folder or the bucket's root.
func (c *call) folderExists(name string) bool {
	if name != "" && !c.bucket.folders.has(name) {
		c.fail(http.StatusNotFound, "The folder does not exist.")
		return false
	}
	return true
}

// folderIsFree replies 409 if name is taken.
func (c *call) folderIsFree(name string) bool {
	if c.bucket.folders.has(name) {
		c.fail(http.StatusConflict, "The folder you tried to create already exists.")
		return false
	}
	return true
}

func (c *call) getFolder() {
	if name := folderName(c.object); c.folderExists(name) {
		c.respondFolder(name)
	}
}

func (c *call) respondFolder(name string) {
	if c.rpc != nil {
		c.rpc.folders.Items = []folderResource{c.folder(name)}
	}
	respond(c, c.folder(name))
}

func (c *call) insertFolder() {
	name := folderName(c.object)
	if !c.validName(c.object) || !c.folderIsFree(name) {
		return
	}
	if c.query.Get("recursive") == "true" || c.folderExists(parentFolder(name)) {
		c.bucket.makeFolders(name)
		c.respondFolder(name)
	}
}

func (c *call) deleteFolder() {
	b, name := c.bucket, folderName(c.object)
	if !c.folderExists(name) {
		return
	}
	if len(b.objects.under(name)) > 0 || len(b.folders.under(name)) > 1 {
		c.fail(http.StatusConflict, "The folder you tried to delete is not empty.")
		return
	}
	b.folders.remove(name)
	c.w.WriteHeader(http.StatusNoContent)
}

func (c *call) listFolders() {
	var reply listing[folderResource]
	limit, shallow := c.pageLimit("pageSize"), c.query.Get("delimiter") == "/"
	for _, name := range c.window(c.bucket.folders.under(c.object)) {
		if shallow && name != c.object && parentFolder(name) != c.object {
			continue
		}
		if len(reply.Items) == limit {
			reply.NextPageToken = pageToken(name)
			break
		}
		reply.Items = append(reply.Items, c.folder(name))
	}
	if c.rpc != nil {
		c.rpc.folders = reply
	}
	respond(c, reply)
}

// renameFolder takes effect at once, but only a poll of its operation says so.
// The objects keep their generations.
func (c *call) renameFolder() {
	b, source, target := c.bucket, folderName(c.object), folderName(c.target)
	if !c.validName(c.target) || !c.folderExists(source) || !c.folderIsFree(target) || !c.folderExists(parentFolder(target)) {
		return
	}
	if strings.HasPrefix(target, source) {
		c.fail(http.StatusBadRequest, "A folder cannot be moved into itself.")
		return
	}
	for rest, made := range b.folders.take(source) {
		b.folders.set(target+rest, made)
	}
	for rest, o := range b.objects.take(source) {
		moved := *o
		moved.Name = target + rest
		b.objects.set(moved.Name, &moved)
	}
	id := rand.Text()
	b.operations[id] = true
	c.respondOperation(id, false)
}

func (c *call) getOperation() {
	c.bucket.mu.Lock()
	defer c.bucket.mu.Unlock()
	if !c.bucket.operations[c.object] {
		c.fail(http.StatusNotFound, "The operation does not exist.")
		return
	}
	c.respondOperation(c.object, true)
}

func (c *call) respondOperation(id string, done bool) {
	name := "projects/_/buckets/" + c.bucket.Name + "/operations/" + id
	if c.rpc != nil {
		c.rpc.operation = name
	}
	respond(c, operationResource{Kind: "storage#operation", Name: name, Done: done})
}
