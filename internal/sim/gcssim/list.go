package gcssim

import (
	"cmp"
	"encoding/base64"
	"strconv"
	"strings"
	"time"
)

const (
	defaultPage = 1000
	maxPage     = 5000
)

// pageToken resumes a listing at name. The dot keeps it from ever being empty.
func pageToken(name string) string { return base64.URLEncoding.EncodeToString([]byte("." + name)) }

// window narrows sorted names to the request's page token and offsets.
func (c *call) window(names []string) []string {
	first := c.query.Get("startOffset")
	if token, _ := base64.URLEncoding.DecodeString(c.query.Get("pageToken")); len(token) > 0 {
		first = string(token[1:])
	}
	return before(from(names, first), c.query.Get("endOffset"))
}

func (c *call) pageLimit(param string) int {
	if c.fault == EmptyPage {
		return 0
	}
	asked, _ := strconv.Atoi(c.query.Get(param))
	if asked <= 0 {
		asked = defaultPage
	}
	return min(asked, maxPage, cmp.Or(c.bucket.PageSize, maxPage))
}

func (c *call) list() {
	page, fields := c.page(), itemMask(c.query.Get("fields"))
	time.Sleep(c.shape.PerListItem * time.Duration(len(page.Items)+len(page.Prefixes)))
	if c.rpc != nil {
		c.rpc.page = page
		return
	}
	reply := listing[objectResource]{
		NextPageToken: page.NextPageToken,
		Prefixes:      page.Prefixes,
		Items:         make([]objectResource, len(page.Items)),
	}
	for i, o := range page.Items {
		reply.Items[i] = c.resource(o, fields)
		if o.KMSKey != "" || c.bucket.ManagedKey {
			reply.Items[i].CRC32C = ""
		}
	}
	respond(c, reply)
}

// page merges the objects and, if asked, the folders under the prefix.
func (c *call) page() (page listing[*Object]) {
	b, prefix, delimiter := c.bucket, c.object, c.query.Get("delimiter")
	limit, trailing := c.pageLimit("maxResults"), c.query.Get("includeTrailingDelimiter") == "true"
	b.mu.Lock()
	defer b.mu.Unlock()
	objects := c.window(b.objects.under(prefix))
	var folders []string
	if delimiter == "/" && c.query.Get("includeFoldersAsPrefixes") == "true" {
		folders = c.window(from(b.folders.under(prefix), prefix+"\x00")) // a folder is not its own child
	}
	for n := 0; len(objects)+len(folders) > 0; n++ {
		var name string
		if len(folders) == 0 || len(objects) > 0 && objects[0] < folders[0] {
			name = objects[0]
		} else {
			name = folders[0]
		}
		if n == limit {
			page.NextPageToken = pageToken(name)
			break
		}
		head, _, nested := strings.Cut(name[len(prefix):], delimiter)
		if delimiter == "" || !nested {
			page.Items = append(page.Items, b.objects.values[name])
			objects = objects[1:]
			continue
		}
		dir := prefix + head + delimiter
		page.Prefixes = append(page.Prefixes, dir)
		if trailing && b.objects.has(dir) && name == dir {
			page.Items = append(page.Items, b.objects.values[dir])
		}
		objects, folders = from(objects, dir+afterAll), from(folders, dir+afterAll)
	}
	return page
}
